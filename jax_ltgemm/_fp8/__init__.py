"""Layers whose products, forward and backward, run in FP8 under a recipe."""
