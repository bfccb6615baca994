"""The JAX primitive behind every product."""
