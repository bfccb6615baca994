"""Converts arrays to 8 bits."""
