"""The output head and its loss."""
