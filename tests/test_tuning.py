"""`Tuning`, and the choice of algorithm."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

import jax_ltgemm as lt
from jax_ltgemm import _device
from tests.lowered import lower_gemm, spec
from tests.oracle import BF16, F16, F32, bias_of, check, jitted, operands

SMALL = {"a": spec((64, 64), BF16), "b": spec((64, 64), BF16)}
# Three candidates, with these workspaces.
OFFERING = dataclasses.replace(_device.ASSUMED_H100, ask=lambda call: [4, 0, 1000])


def choices_for(*shape):
    from jax_ltgemm import _extension

    return [choice for choice in _extension.choices() if choice.shape == shape]


def test_tuning_is_a_frozen_value():
    assert dataclasses.astuple(lt.Tuning()) == (True, 32 * 2**20, 0, None)
    assert len({lt.Tuning(), lt.Tuning(), lt.Tuning(sm_count=8)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        lt.Tuning().autotune = False


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("autotune", "no", TypeError),
        ("workspace_bytes", 1e6, TypeError),
        ("workspace_bytes", -1, ValueError),
        ("sm_count", True, TypeError),
        ("sm_count", 2**31, ValueError),
        ("algorithm", -1, ValueError),
    ],
)
def test_a_bad_field_is_named(field, value, error):
    with pytest.raises(error, match=f"{field} must .* got '?{value}"):
        lt.Tuning(**{field: value})


@pytest.mark.parametrize(
    ("flags", "processes", "autotune"),
    [
        ("", 1, True),
        ("", 2, False),
        ("--xla_gpu_deterministic_ops=true", 1, False),
        ("--xla_gpu_deterministic_ops=false", 1, True),
        ("--xla_gpu_exclude_nondeterministic_ops --other", 1, False),
        ("--xla_gpu_autotune_level=0", 1, False),
    ],
)
def test_autotuning_is_off_by_default_where_bits_must_repeat(
    monkeypatch, flags, processes, autotune
):
    jax.devices()  # XLA reads its flags once, and must not see these.
    monkeypatch.setenv("XLA_FLAGS", flags)
    with mock.patch("jax.process_count", return_value=processes):
        assert lower_gemm(**SMALL).call.tuning.autotune == autotune
        assert lower_gemm(**SMALL, tuning=lt.Tuning(autotune=True)).call.tuning.autotune


@pytest.mark.parametrize(
    ("tuning", "shape"),
    [(lt.Tuning(), (1024,)), (lt.Tuning(autotune=False), (256,)), (lt.Tuning(algorithm=1), None)],
)
def test_the_workspace_is_no_larger_than_can_be_used(tuning, shape):
    workspace = lower_gemm(OFFERING, **SMALL, tuning=tuning).call.results.get("workspace")
    assert getattr(workspace, "shape", None) == shape


def test_an_index_past_the_candidates_is_refused():
    with pytest.raises(ValueError, match=r"tuning\.algorithm is 3.*3 candidates"):
        lower_gemm(OFFERING, **SMALL, tuning=lt.Tuning(algorithm=3))


@pytest.mark.parametrize(
    "tuning",
    [lt.Tuning(autotune=False), lt.Tuning(workspace_bytes=0), lt.Tuning(sm_count=8, algorithm=0)],
    ids=str,
)
def test_results_do_not_depend_on_tuning(gemm, tuning):
    check(gemm, **operands(64, 72, 8192, BF16), tuning=tuning)


@pytest.mark.gpu
def test_candidates_are_timed_once_and_the_fastest_is_kept():
    for alpha in (1, 2, 3):  # Three executables.
        check(lt.gemm, **operands(520, 528, 536, BF16), alpha=alpha)
    (choice,) = choices_for(520, 528, 536)
    assert len(choice.microseconds) == len(choice.candidates) > 1
    assert choice.microseconds[choice.index] == min(choice.microseconds) > 0


@pytest.mark.gpu
def test_without_autotuning_nothing_is_timed():
    check(lt.gemm, **operands(520, 528, 544, BF16), tuning=lt.Tuning(autotune=False))
    (choice,) = choices_for(520, 528, 544)
    assert choice.index == 0 and not choice.microseconds


@pytest.mark.gpu
def test_the_workspace_limit_holds():
    for limit in (2**25, 0):
        check(lt.gemm, **operands(64, 64, 32768, BF16), tuning=lt.Tuning(workspace_bytes=limit))
    roomy, bare = (max(c.workspace_bytes for c in x.candidates) for x in choices_for(64, 64, 32768))
    assert 0 < roomy <= 2**25 and bare == 0


@pytest.mark.gpu
def test_sm_count_reaches_the_heuristic():
    for count in (0, 2):
        check(lt.gemm, **operands(64, 128, 32768, BF16), tuning=lt.Tuning(sm_count=count))
    whole, part = ([c.splits for c in x.candidates] for x in choices_for(64, 128, 32768))
    assert whole != part


def every_way(**arguments):
    """The results of the tuned, the untuned and each hand-picked algorithm."""
    count = len(_device.current_device().ask(lower_gemm(**arguments).call))
    tunings = [lt.Tuning(), lt.Tuning(autotune=False)]
    tunings += [lt.Tuning(algorithm=index) for index in range(count)]

    def run(**arguments):
        return [lt.gemm(**arguments, tuning=t, implementation="cublaslt") for t in tunings]

    return [np.asarray(out).astype(F32) for out in jitted(run, **arguments)]


@pytest.mark.gpu
@pytest.mark.parametrize("k", [8193, 8200, 12289, 16385, 16387, 24577, 32769])
@pytest.mark.parametrize(("m", "n"), [(128, 256), (768, 768), (16, 4096)])
def test_no_algorithm_splits_k_wrongly(m, n, k):
    arguments = operands(m, n, k, BF16, (True, False))
    want = (arguments["a"].astype(F32).T @ arguments["b"].astype(F32)).astype(BF16)
    # Without the padding, which would hide most uneven splits from the guard.
    with mock.patch("jax_ltgemm._plan.pad", lambda dims, *_, **__: dims):
        for out in every_way(**arguments):
            np.testing.assert_array_equal(out, want.astype(F32))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(16, 32, 32), (33, 35, 37), (1, 512, 512), (130, 258, 5), (2048, 4096, 512)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(F32, None), (F32, "highest"), (BF16, None), (F16, None), (F16, "F16_F16_F16")],
    ids=str,
)
def test_no_algorithm_hides_nan_behind_relu(dtype, precision, shape):
    arguments = operands(*shape, dtype) | {"bias": bias_of(shape[1])}
    arguments["a"][0, 0] = np.nan
    want = np.maximum(
        arguments["a"].astype(F32) @ arguments["b"].astype(F32) + arguments["bias"], 0
    )
    for out in every_way(**arguments, activation="relu", precision=precision):
        assert np.array_equal(out, want.astype(dtype).astype(F32), equal_nan=True)
