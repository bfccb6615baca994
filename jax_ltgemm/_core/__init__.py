"""The values, checks and plain-JAX definition that everything else shares."""
