"""What the linen and NNX modules are built from."""
