"""Runs a function on samples, and rounds each weight to suit the inputs that its products saw."""
