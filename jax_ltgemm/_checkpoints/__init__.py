"""Reads Hugging Face checkpoints, and turns their quantised layers into frozen weights."""
