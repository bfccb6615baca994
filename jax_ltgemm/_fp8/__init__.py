"""Quantising, and layers whose products run in FP8."""
