"""Races against XLA and PyTorch. Run `python -m benchmarks` from the checkout."""
