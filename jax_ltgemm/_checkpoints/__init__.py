"""Reads and writes Hugging Face checkpoints, whose quantised layers are frozen weights."""
