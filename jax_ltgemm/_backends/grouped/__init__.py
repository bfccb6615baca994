"""The grouped kernel, which runs `ragged_dot`, and some dense products as a single group."""
