"""Pickles from earlier releases look for `Quantized` here."""

from jax_ltgemm._quantize.quantized import Quantized

__all__ = ["Quantized"]
