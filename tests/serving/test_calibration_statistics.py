"""What calibration collects: `x.T @ x` for each matrix, however the function reaches it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from jax_ltgemm._convert.calibration import calibrate
from tests.support.converted import everything, integers
from tests.support.meshes import AUTO, EXPLICIT, mesh_of, put

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("error::UserWarning")]

X, W, STACK = integers(8, 4), integers(4, 4), integers(3, 4, 4)


def collected(fn, params, *sample, samples=None):
    """The statistics, by the names of the siblings that share them. Nothing is rounded."""
    found = {}

    def record(run, statistics, device):
        names = " ".join(x.name.removeprefix("[0]") for x in run.siblings)
        found.setdefault(names, []).extend(np.asarray(statistics.sums))
        return []

    with (
        mock.patch.object(calibrate, "_round_run", record),
        mock.patch.object(calibrate, "_joined", lambda like: like),
    ):
        options = {"where": everything, "calibration": samples or [sample], "progress": False}
        lt.quantize_weights(fn, params, *sample, format="int8", **options)
    return found


def assert_saw(found, *inputs):
    np.testing.assert_array_equal(found, [x.T @ x for x in inputs])


def in_turn(x, layers):
    """The input of each layer."""
    return [functools.reduce(np.matmul, layers[:index], x) for index in range(len(layers))]


def scanned(w, x, **options):
    return lax.scan(lambda x, w: (x @ w, None), x, w, **options)[0]


def in_a_while_loop(w, x):
    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ w[s[0]]), (0, x))[1]


def in_rules(w, x):
    @jax.custom_vjp
    def layer(x, w):
        return jax.checkpoint(jnp.matmul)(x, w)

    layer.defvjp(lambda x, w: (x @ w, None), lambda _, g: (g, None))
    return lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]


@pytest.mark.parametrize(
    "fn",
    [
        scanned,
        in_a_while_loop,
        in_rules,
        lambda w, x: functools.reduce(jax.jit(jnp.matmul), list(w), x),
    ],
    ids=["scan", "while", "rules", "jit"],
)
def test_each_layer_of_a_stack_has_its_own(fn):
    assert_saw(collected(fn, STACK, X)[""], *in_turn(X, STACK))


def test_scans_may_be_nested_reversed_and_along_any_axis():
    def fn(w, x):
        outer = lax.scan(
            lambda x, w: (scanned(w, x, reverse=True), None), x, w.transpose(2, 0, 3, 1)
        )
        return outer[0]

    w = integers(2, 4, 2, 4)  # [inner, N, outer, K]
    a, b, c, d = in_turn(X, [w[i, :, j].T for j in (0, 1) for i in (1, 0)])
    assert_saw(collected(fn, w, X)[""], b, d, a, c)


def test_each_expert_has_its_own_rows_and_spare_rows_count_for_none():
    def fn(w, x, sizes):
        return lax.scan(lambda _, w: (None, lax.ragged_dot(x, w, sizes)), None, w)[1]

    x = np.concatenate([X[:7], np.full((1, 4), np.nan, np.float32)])
    found = collected(fn, integers(2, 3, 4, 2), x, np.array([1, 0, 6]))
    assert_saw(found[""], *[X[:1], X[:0], X[1:7]] * 2)


def test_a_batch_of_experts_has_its_rows_by_expert():
    x = integers(5, 3, 4)
    found = collected(lambda w, x: jnp.einsum("enk,tek->ten", w, x), STACK, x)
    assert_saw(found[""], *x.swapaxes(0, 1))


def test_matrices_that_one_product_keeps_apart_can_share_the_rows_of_another():
    def fn(w, x):
        return jnp.einsum("tk,ekn->ten", x, w), X[:2] @ w[1]

    assert_saw(collected(fn, STACK, X)[""], X, np.concatenate([X, X[:2]]), X)


def test_inputs_are_in_the_stored_order_even_if_a_product_has_only_some():
    def fn(params, x):
        halves = x[:, :2] @ params["split"][2:] + x[:, 2:] @ params["split"][:2]
        return halves, lax.dot(x.reshape(8, 2, 2), params["heads"], dimension_numbers=numbers)

    numbers = ((1, 2), (1, 0)), ((), ())
    found = collected(fn, {"split": W, "heads": integers(2, 2, 3)}, X)
    assert_saw(found["['heads']"], X[:, [0, 2, 1, 3]])
    rows = np.block([[0 * X[:, :2], X[:, :2]], [X[:, 2:], 0 * X[:, :2]]])
    assert_saw(found["['split']"], rows)


def test_only_the_branch_that_runs_counts_and_samples_may_differ_in_shape():
    def fn(w, x, index):
        return lax.switch(index, [lambda: x @ w[0], lambda: x @ w[2]])

    samples = [(X, np.int32(1)), (X[:3], np.int32(0)), (X[3:6], np.int32(0))]
    assert_saw(collected(fn, STACK, *samples[0], samples=samples)[""], X[:6], X[:0], X)


def test_a_tied_weight_sees_the_inputs_of_all_its_products_beside_a_frozen_one():
    def fn(params, x):
        return (
            lt.linear(params["a"][np.arange(4)] + x[:4] @ params["a"], params["frozen"])
            @ params["b"]
        )

    frozen = lt.Quantized(np.eye(4, dtype=np.int8), np.float32(2))
    found = collected(fn, {"a": W, "b": W, "frozen": frozen}, X)
    assert_saw(found["['a']"], np.concatenate([X[:4], 2 * (W + X[:4] @ W)]))


def test_siblings_share_and_weights_that_only_look_alike_do_not():
    def fn(params, x):
        def step(x, pair):
            index, w = pair
            project = jax.jit(lambda x, w: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16))
            others = [
                x @ params[name][i]
                for name, i in zip("cde", (index, index, 2 - index), strict=True)
            ]
            return x + 1, (project(x, w["a"]), project(x, w["b"]), others)

        return lax.scan(step, x, (jnp.arange(3), {name: params[name] for name in "ab"}))

    found = collected(fn, {name: STACK.copy() for name in "abcde"}, X)
    assert list(found) == ["['c'] ['d']", "['e']", "['a'] ['b']"]
    assert_saw(found["['a'] ['b']"], X, X + 1, X + 2)
    assert_saw(found["['e']"], X + 2, X + 1, X)


def test_siblings_that_a_sample_gives_different_inputs_are_refused():
    def attend(params, x, context):
        return x @ params["q"], (x if context is None else context) @ params["k"]

    params, samples = {"q": W, "k": W.copy()}, [(X, None), (X, X + 1)]
    with pytest.raises(
        ValueError, match=r"\['q'\] and .*\['k'\] have the same inputs with example"
    ):
        collected(attend, params, *samples[0], samples=samples)
    assert_saw(collected(attend, params, *samples[1], samples=samples)["['k']"], np.r_[X, X + 1])


def test_with_little_memory_an_iterator_is_read_once_for_several_passes(monkeypatch):
    def samples():
        x = X[:4].copy()
        yield (x,)
        x[:] = X[4:]  # As a loader that has one buffer does.
        yield (x,)
        yield (jnp.asarray(X[:4]),)

    monkeypatch.setattr(calibrate, "memory_budget", lambda device: 2 * W.nbytes)
    layers, fn = integers(5, 4, 4).clip(-1, 1), mock.Mock(wraps=scanned, __name__="scanned")
    with mock.patch.object(calibrate.Statistics, "zeros", wraps=calibrate.Statistics.zeros) as made:
        found = collected(fn, layers, X[:4], samples=samples())
    assert [call.args[0] for call in made.call_args_list] == [2, 2, 1]
    assert_saw(found[""], *in_turn(np.concatenate([X, X[:4]]), layers))
    assert fn.call_count == 3  # To find the products, and for each length of a run.


@pytest.mark.parametrize(("kind", "check_vma"), [(EXPLICIT, True), (AUTO, False)])
def test_the_devices_of_a_shard_map_add_theirs_up(kind, check_vma):
    mesh, specs = mesh_of(kind), [P("y"), P(None, "y"), P("y", "x")]

    @jax.shard_map(
        mesh=mesh, in_specs=(specs[:2], specs[2]), out_specs=specs[2], check_vma=check_vma
    )
    def fn(weights, x):
        return x @ weights[0] + x @ weights[1].reshape(2, 4, 4)[1]

    x = integers(2, 8, 4)
    experts, other, placed = put(mesh, [integers(2, 4, 4), integers(2, 2, 4, 4), x], specs)
    found = collected(fn, [experts, other], placed)
    assert_saw(found["[0]"], *x)
    assert_saw(found["[1]"], X[:0], X[:0], *x)
