"""Products of 16-bit activations with a frozen weight in 4 or 8 bits."""
