"""Whatever the passes fuse, a random program keeps its values and its gradients."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltgemm as lt
from jax_ltgemm._convert import policy
from tests.support.converted import everything, normal, relative_error
from tests.support.random_programs import ROWS, WIDTH, random_program
from tests.support.seeded import parametrize_seeds


def pytest_generate_tests(metafunc):
    parametrize_seeds(metafunc, one_in=2 if "way" not in metafunc.fixturenames else 4)


def test_a_random_program(seed):
    program, count, description = random_program(seed)
    weights = [normal(WIDTH, WIDTH, deviation=0.25, seed=seed + i) for i in range(count)]
    given = weights = list(map(jnp.asarray, weights))
    if is_frozen := seed % 3 == 0:
        given = [lt.quantize(w, jnp.int8, block=(-1, 1)) for w in weights]
        # With scales that are powers of two, bfloat16 holds the weights exactly.
        given = [w._replace(scale=2 ** jnp.round(jnp.log2(w.scale))) for w in given]
        weights = [w.dequantize(jnp.bfloat16) for w in given]
    biases = [normal(WIDTH, seed=seed + i) for i in range(count)]
    x, cotangent = normal(2, ROWS, WIDTH, seed=seed)

    def with_gradients(fn, frozen):
        def of_arrays(weights, biases, x):
            return fn(list(zip(frozen if is_frozen else weights, biases, strict=True)), x)

        def run(*args):
            result, backward = jax.vjp(of_arrays, *args)
            return jax.tree.leaves((result, backward(cotangent)))

        with jax.default_matmul_precision("highest"):
            return jax.jit(run)([] if is_frozen else weights, biases, x)

    found = with_gradients(lt.convert(program, where=everything), given)
    for y, want in zip(found, with_gradients(program, weights), strict=True):
        assert y.dtype == want.dtype
        np.testing.assert_allclose(
            y, want, atol=1e-4 * max(abs(want).max(), 1), err_msg=str(description)
        )


@pytest.mark.parametrize(
    "way", ["emulated", pytest.param("cublaslt", marks=pytest.mark.gpu)], indirect=True
)
def test_a_random_program_in_the_kernel_for_few_rows(way, seed):
    """That kernel needs 16 bits, so the error is measured against the original's own."""
    program, count, description = random_program(seed)
    shapes = [(WIDTH, WIDTH), (WIDTH,)]
    params = [[normal(*x, deviation=0.25, seed=seed + i) for x in shapes] for i in range(count)]
    params, x = jax.tree.map(jnp.bfloat16, (params, normal(ROWS, WIDTH, seed=seed)))
    given = params
    if seed % 2:
        given = [(lt.quantize(w, jnp.int8, block=(-1, 1)), b) for w, b in params]
        params = [(w.dequantize(jnp.bfloat16), b) for w, b in given]
    with mock.patch.object(policy, "_LARGE_WEIGHT", 1):
        found = jax.jit(lt.convert(program))(given, x)
    with jax.default_matmul_precision("highest"):
        want = jax.jit(program)(*jax.tree.map(jnp.float32, (params, x)))
    own = jax.jit(program)(params, x)
    assert found.dtype == own.dtype
    assert relative_error(found, want) < 0.01 + 3 * relative_error(own, want), description
