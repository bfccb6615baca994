"""`convert` and `quantize_weights`, which work on the traced program of a whole function."""
