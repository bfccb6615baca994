"""The cuBLASLt back end."""
