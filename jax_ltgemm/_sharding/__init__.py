"""Runs an operation on the shards of a mesh."""
