"""Prints how algorithms were chosen, and digests of results: `[--load FILE] [--save FILE]`."""

import argparse
import hashlib
import json

import jax

import jax_ltgemm as lt
from jax_ltgemm import _extension
from tests.support.oracle import BF16, F32, normal

parser = argparse.ArgumentParser()
parser.add_argument("--load")
parser.add_argument("--save")
options = parser.parse_args()


def digest(tuning):
    """The long K makes algorithms split it, and so differ in their bits."""

    def products(a, b, bias):
        return [
            lt.gemm(a, b, out_dtype=F32, tuning=tuning),
            lt.gemm(a.reshape(3, 16, -1)[..., :8191], b[:8191, :77], out_dtype=F32, tuning=tuning),
            lt.linear(a, b, bias, activation="gelu", tuning=tuning),
            lt.linear(a, b, recipe="fp8_row", out_dtype=F32, tuning=tuning),
        ]

    results = jax.jit(products)(
        *(normal(shape, BF16) for shape in ((48, 16384), (16384, 256), (256,)))
    )
    return hashlib.sha256(b"".join(jax.device_get(x).tobytes() for x in results)).hexdigest()


if options.load:
    lt.load_tuning(options.load)
report = {"tuned": digest(None), "untuned": digest(lt.Tuning(autotune=False))}
if options.save:
    lt.save_tuning(options.save)
print(json.dumps(report | {"origins": sorted({choice[-1] for choice in _extension.choices()})}))
