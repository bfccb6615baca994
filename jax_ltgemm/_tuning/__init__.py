"""Saves and loads choices of algorithm. Pickles from earlier releases look for `Tuning` here."""

from jax_ltgemm._core.tuning import Tuning

__all__ = ["Tuning"]
