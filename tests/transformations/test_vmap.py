"""vmap over any mix of arguments."""

import itertools

import jax
import numpy as np
import pytest

from tests.support.oracle import BF16, E4M3, F32, assert_right, bias_of, distinct, integers, wide

pytestmark = pytest.mark.one_plain_case


def check_vmap(gemm, examples, in_axes, **options):
    """Maps over the arguments in `in_axes`. The rest are the first example's."""
    arrays = {
        name: np.stack([example[name] for example in examples], in_axes[name])
        if name in in_axes
        else value
        for name, value in examples[0].items()
    }
    axes = {name: in_axes.get(name) for name in arrays}
    results = jax.jit(jax.vmap(lambda arrays: gemm(**arrays, **options), (axes,)))(arrays)
    results = jax.device_get(results)
    for i, example in enumerate(examples):
        arguments = examples[0] | {name: example[name] for name in in_axes}
        assert_right(jax.tree.map(lambda x, i=i: x[i], results), **arguments, **options)


def layer(i, dtype=BF16, m=8, n=24, k=16):
    a, b = integers((m, k), dtype, seed=i), integers((k, n), dtype, seed=i + 10)
    return {"a": a, "b": b, "bias": bias_of(3, n)[i]}


def subsets(*names):
    return [c for size in range(1, len(names) + 1) for c in itertools.combinations(names, size)]


@pytest.mark.parametrize(
    "axes", list(itertools.product([None, 0, 1, 2], [None, 0, 1, 2], [None, 0]))[1:], ids=str
)
def test_every_axis_of_operands_and_bias(gemm, axes):
    in_axes = {
        n: axis for n, axis in zip(("a", "b", "bias"), axes, strict=True) if axis is not None
    }
    check_vmap(gemm, [layer(i) for i in range(3)], in_axes, activation="relu")


@pytest.mark.parametrize("mapped", subsets("a", "b", "a_scale", "b_scale"), ids="-".join)
@pytest.mark.parametrize(
    ("a_scale", "b_scale"),
    [((), ()), ((130, 1), (1, 136)), ((130, 2), (2, 2)), ((2, 2), (2, 2))],
    ids=["tensor", "row", "1x128", "128x128"],
)
def test_every_mix_of_operands_and_scales(gemm, a_scale, b_scale, mapped):
    examples = [
        layer(i, E4M3, 130, 136, 256)
        | {"a_scale": distinct((3, *a_scale))[i], "b_scale": distinct((3, *b_scale), seed=1)[i]}
        for i in range(3)
    ]
    check_vmap(gemm, examples, dict.fromkeys(mapped, 0), precision="highest")


@pytest.mark.parametrize("with_a", [False, True])
@pytest.mark.parametrize("name", ["c", "alpha", "beta", "out_scale"])
@pytest.mark.parametrize("return_amax", [False, True])
def test_c_and_the_scalars(gemm, name, with_a, return_amax):
    def example(i):
        scalars = dict(zip(("alpha", "beta", "out_scale"), distinct((3, 3))[i], strict=True))
        return layer(i) | {"c": integers((8, 24), BF16, seed=i)} | scalars

    examples = [example(i) for i in range(3)]
    if name != "out_scale":
        for example in examples:
            del example["out_scale"]
    in_axes = {name: 0} | ({"a": 0} if with_a else {})
    check_vmap(gemm, examples, in_axes, return_amax=return_amax)


@pytest.mark.parametrize("count", [1, 3])
def test_each_example_has_its_own_amax(gemm, count):
    examples = [layer(i, E4M3) for i in range(count)]
    check_vmap(gemm, examples, {"a": 0}, out_dtype=E4M3, return_amax=True)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("vector", ["a", "b"])
def test_vectors_against_a_shared_matrix(gemm, vector, axis):
    shapes = {"a": (24, 16), "b": (16, 24), vector: (16,)}
    examples = [{n: integers(shape, BF16, seed=i) for n, shape in shapes.items()} for i in range(3)]
    check_vmap(gemm, examples, {vector: axis})


def test_an_empty_map(gemm):
    out, amax = jax.vmap(lambda a: gemm(a, integers((8, 4)), return_amax=True))(integers((0, 2, 8)))
    assert (out.shape, amax.shape) == ((0, 2, 4), (0,))


def test_nested_300_by_300(gemm):
    a, b = integers((300, 16, 16)), integers((300, 16, 16), seed=1)
    out = jax.jit(jax.vmap(jax.vmap(gemm, (None, 0)), (0, None)))(a, b)
    np.testing.assert_array_equal(out, a[:, None] @ b[None, :])


def test_nested_300_by_300_over_both_operands(gemm):
    a, b = integers((300, 300, 16, 16), BF16), integers((300, 300, 16, 16), BF16, seed=1)
    out = jax.jit(jax.vmap(jax.vmap(gemm)))(a, b)
    np.testing.assert_array_equal(wide(out), a.astype(F32) @ b.astype(F32))
