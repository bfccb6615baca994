"""A scale states its own axes and block size. The public functions use only blocks of 128."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from jax_ltgemm._api.options import check_options
from jax_ltgemm._api.product import make_product
from jax_ltgemm._api.run import run
from jax_ltgemm._core.axes import Labelled
from tests.sharding.test_sharding import both_kinds, mesh_of, put
from tests.support import emulated_cublaslt
from tests.support.derivatives import assert_close
from tests.support.emulation import planner_on_the_cpu
from tests.support.oracle import E4M3, F32, distinct, integers, wide


def scaled_product(block, a, b, b_scale):
    """`a[p, q] @ (b[q, r] * b_scale[Q, r])`, where no axis is called k."""
    operands = {"a": Labelled(a, "pq"), "b": Labelled(b, "qr")}
    operands["b_scale"] = Labelled(b_scale, "Qr", block)
    return run(make_product(operands, "pr", check_options(out_dtype=F32), {}))[0]


def arguments(block, k, dtype=E4M3):
    return integers((24, k), dtype), integers((k, 32), dtype), distinct((-(-k // block), 32))


def formula(block, a, b, b_scale):
    return wide(a) @ (wide(b) * np.repeat(wide(b_scale), block, -2)[..., : len(b), :])


@pytest.mark.parametrize("block", [32, 128])
def test_values_under_vmap(way, block):
    a, b, scale = arguments(block, 300)
    scales = np.stack([scale, scale * 3])
    got = jax.jit(jax.vmap(lambda scale: scaled_product(block, a, b, scale)))(scales)
    # FP8 kernels sum in less than float32, but these integers are exact there too.
    assert_close(got, formula(block, a, b, scales))


def test_the_gradient_of_the_scale(way):
    a, b, scale = arguments(32, 80, F32)
    with jax.default_matmul_precision("highest"):
        got = jax.jit(jax.grad(lambda scale: scaled_product(32, a, b, scale).sum()))(scale)
    terms = wide(a).sum(0)[:, None] * wide(b)
    assert_close(got, np.add.reduceat(terms, [0, 32, 64]))


def test_cublaslt_takes_blocks_of_128_on_any_label_and_no_other_size():
    (fused,) = lt.explain(scaled_product, 128, *arguments(128, 256))
    (dequantized,) = lt.explain(scaled_product, 32, *arguments(32, 256))
    assert fused.fused == ("b_scale",)
    assert dequantized.reason.startswith("XLA applies b_scale first")


@both_kinds
@pytest.mark.parametrize("k", [256, 192], ids=["whole blocks", "split blocks"])
def test_a_sharded_contraction(kind, k):
    arrays, mesh = arguments(32, k), mesh_of(kind)

    def product(a, b, scale):
        operands = {"a": Labelled(a, "pq"), "b": Labelled(b, "qr")}
        operands["b_scale"] = Labelled(scale, "Qr", 32)
        out_sharding = P() if mesh.explicit_axes else None
        options = check_options(out_dtype=F32, out_sharding=out_sharding, implementation="cuda")
        return run(make_product(operands, "pr", options, {}))[0]

    with planner_on_the_cpu(emulated_cublaslt.launch_traced), jax.set_mesh(mesh):
        got = jax.jit(product)(*put(mesh, arrays, [P(None, "x"), P("x"), P()]))
    assert_close(got, formula(32, *arrays))
