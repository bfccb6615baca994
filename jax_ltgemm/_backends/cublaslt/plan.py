"""The planner: turns a problem into one call to cuBLASLt, using only shapes and types.

It asks cuBLASLt whether the call has an algorithm, so it can fuse less on a GPU or library that
lacks a kernel. The answer also sizes the workspace, which is a further result that XLA allocates.
Without a GPU, it assumes an H100 with cuBLAS 13.1 and reserves the whole workspace limit.

cuBLASLt can stride over one batch axis, so it gets the longest. The handler loops over the others,
so broadcasting never copies an operand. It loops over all of them for int8 and for row and block
scales, because cuBLASLt refuses such batches.
"""

import dataclasses
import math

import jax
import numpy as np
from jax import lax

from jax_ltgemm._backends.cublaslt.call import Call, scale_shape
from jax_ltgemm._backends.cublaslt.fusion import (
    Fusion,
    fusions,
    rounded_bias_dtype,
)
from jax_ltgemm._backends.cublaslt.padding import ALIGNMENT, Counts, Dims, pad
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.kernel import NoKernel
from jax_ltgemm._backends.known_faults import (
    AMAX_OF_BIAS,
    INT8,
    LONG_VECTORS,
    MISALIGNED_ROUNDING,
    RELU_NAN,
    RELU_NAN_IN_MAIN_KERNELS,
    SHARED_BATCH,
)
from jax_ltgemm._backends.layout import Layout, choose_layout
from jax_ltgemm._backends.record import matrix_sizes
from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import MAX_LENGTH, Labelled, Size, flat_size
from jax_ltgemm._core.dtypes import (
    COMPLEX,
    EIGHT_BIT,
    F32,
    F64,
    FP8,
    I8,
    SIXTEEN_BIT,
    can_represent,
)
from jax_ltgemm._core.problem import Operands, Problem, has_out_scale, sizes_of, subset
from jax_ltgemm._core.tuning import Tuning, may_time

_MAX_ROWS = 2**30
# cuBLAS 13.0.2 to 13.2.0 refuses int8 with more rows than this, or with a batch.
_MAX_INT8_ROWS = 2**16
# For a smaller result and a long K, cuBLAS 13.1 has no fast kernel with row scales and a bias.
_FILLS_THE_GPU = 2**22


@dataclasses.dataclass(frozen=True)
class Plan:
    """One call to cuBLASLt, and what XLA does around it.

    Attributes:
        problem, operands: What the call and its epilogue compute, after any dequantising.
        given_operands: The operands before that.
        relu_follows: XLA applies a ReLU that `problem` leaves out.
        notes: For `explain`: where the plan departs from the request, and why.
    """

    problem: Problem
    operands: Operands
    given_operands: Operands
    device: Device
    layout: Layout
    fusion: Fusion
    call: Call
    relu_follows: bool = False
    notes: tuple[str, ...] = ()


def plan(problem: Problem, operands: Operands, device: Device) -> Plan:
    """Plans the product as it is or, if no kernel takes its scales, after dequantising."""
    if "b_gate" in operands:
        raise NoKernel("cuBLASLt has no gate")
    operands = _round_bias(problem, operands)
    try:
        return _most_fused_plan(problem, operands, device)
    except NoKernel:
        if not reference.scaled_along_k(problem, operands):
            raise
    found = _most_fused_plan(*reference.dequantize(problem, operands), device)
    return dataclasses.replace(found, given_operands=operands)


def _round_bias(problem: Problem, operands: Operands) -> Operands:
    """Rounds the bias as the fused kernel would need it, whether or not that kernel is used.

    Under `grad`, GELU may be left unfused, and that must not change the result.
    """
    activation, bias, dtype = problem.activation, operands.get("bias"), rounded_bias_dtype(problem)
    if not (activation and activation.cublaslt_epilogue and bias) or activation.saves_result:
        return operands
    rounds = bias.array.dtype in (F32, F64) and not can_represent(dtype, bias.array.dtype)
    if not rounds or problem.dtypes[0] not in (problem.out_dtype, *FP8):
        return operands
    # Without the barrier, XLA would cancel this cast against one back to float32.
    rounded = lax.optimization_barrier(reference.cast_addend(problem, bias.array, dtype))
    return {**operands, "bias": bias.with_array(rounded)}


def _most_fused_plan(problem: Problem, operands: Operands, device: Device) -> Plan:
    """The most fused plan that the device has an algorithm for. Raises `NoKernel` if none."""
    dtypes = problem.arithmetic.dtypes
    if dtypes[0] in FP8 and not device.has_fp8:
        raise NoKernel(f"{device} has no FP8 arithmetic")
    if dtypes[0] == I8 and device.has_fault(INT8):
        raise NoKernel(f"{device} {INT8.effect}")
    if _relu_must_follow(problem, operands, device):
        found = _most_fused_plan(dataclasses.replace(problem, activation=None), operands, device)
        note = f"XLA applies relu afterwards: {device} {RELU_NAN_IN_MAIN_KERNELS.effect}"
        return dataclasses.replace(found, relu_follows=True, notes=(note, *found.notes))

    layout = choose_layout(operands, problem.out_axes, k_last=dtypes[0] in EIGHT_BIT)
    if device.has_fault(LONG_VECTORS) and 1 in matrix_sizes(layout, operands)[:2]:
        raise NoKernel(f"{device} {LONG_VECTORS.effect}")
    refusal = ""
    for fusion in fusions(problem, operands, layout, device):
        call = _build_call(problem, operands, layout, fusion, device)
        _check_limits(call)
        if fault := _epilogue_fault(call, device):
            refusal = fault
        elif (workspace := _workspace_bytes(call, device)) is None:
            refusal = f"{device} has no algorithm that fuses it"
        else:
            fusion = dataclasses.replace(fusion, reason=fusion.reason or refusal)
            call = call.with_workspace(workspace)
            return Plan(problem, operands, operands, device, layout, fusion, call)

    if problem.tuning and problem.tuning.sm_count:
        # With few multiprocessors and no workspace there may be no FP8 kernel. XLA would use all.
        tuning = dataclasses.replace(problem.tuning, sm_count=0)
        found = _most_fused_plan(dataclasses.replace(problem, tuning=tuning), operands, device)
        note = f"plans for all multiprocessors: no algorithm suits {problem.tuning.sm_count}"
        return dataclasses.replace(found, notes=(note, *found.notes))
    raise NoKernel(f"{device} offers no algorithm for this {dtypes[0]} x {dtypes[1]} product")


def _relu_must_follow(problem: Problem, operands: Operands, device: Device) -> bool:
    """Whether XLA must apply ReLU after the call, to avoid a known fault.

    ReLU commutes with rounding, so it can be applied to the finished result. With an amax or an
    `out_scale` it cannot, but then nothing is fused for these types anyway.
    """
    is_relu = problem.activation is not None and problem.activation.cublaslt_epilogue == "relu"
    is_last = problem.amax_axes is None and not has_out_scale(problem, operands)
    real = problem.arithmetic.dtypes[0] not in EIGHT_BIT and problem.out_dtype not in COMPLEX
    return is_relu and is_last and real and device.has_fault(RELU_NAN_IN_MAIN_KERNELS)


def _build_call(
    problem: Problem, operands: Operands, layout: Layout, fusion: Fusion, device: Device
) -> Call:
    sizes, arithmetic = sizes_of(operands), problem.arithmetic
    x_mode, w_mode = fusion.scale_modes
    blocks = "1x128" in fusion.scale_modes

    def batch_of(*names: str) -> list[Size]:
        varies = {label for name in names for label in operands[name].varies}
        return [flat_size(group, sizes) if varies & set(group) else 1 for group in layout.batch]

    batch, x_batch, w_batch = batch_of("a", "b"), batch_of(layout.x), batch_of(layout.w)
    dims = Dims(
        *(flat_size(group, sizes) for group in (layout.rows, layout.columns, layout.k_axes))
    )
    counts = Counts(*map(math.prod, (x_batch, w_batch, batch)))
    m, n, k = pad(dims, counts, layout, arithmetic, fusion.d_dtype, blocks=blocks)

    def buffer(
        batch: list[Size], matrix: tuple[Size, Size], dtype: np.dtype | None
    ) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*batch, *matrix), dtype)

    dtypes = dict(zip("ab", arithmetic.dtypes, strict=True))
    inputs = {
        "x": buffer(x_batch, (k, m) if layout.x_transposed else (m, k), dtypes[layout.x]),
        "w": buffer(w_batch, (n, k) if layout.w_transposed else (k, n), dtypes[layout.w]),
    }
    results = {"d": buffer(batch, (m, n), fusion.d_dtype)}
    scalar = (1, 1), arithmetic.accumulator
    formats = {
        "c": ((m, n), fusion.c_dtype),
        "aux": ((m, n), fusion.d_dtype),
        "bias": ((1, n), fusion.bias_dtype),
        "x_scale": (scale_shape(x_mode, m, k), F32),
        "w_scale": (scale_shape(w_mode, n, k), F32),
        "d_scale": scalar,
        "alpha": scalar,
        "beta": scalar,
    }
    for name, sources in fusion.sources.items():
        inputs[name] = buffer(batch_of(*sources), *formats[name])
    if fusion.complete and problem.amax_axes is not None:
        results["amax"] = buffer(batch_of(), (1, 1), F32)
    if fusion.complete and problem.returns_preactivation:
        results["aux"] = results["d"]

    int8 = arithmetic.compute == "32I"
    stridable = [] if int8 or x_mode != "scalar" else list(range(len(batch)))
    if device.has_fault(SHARED_BATCH):
        matrices = [inputs[name].shape for name in ("x", "w", "c", "aux") if name in inputs]
        stridable = [i for i in stridable if all(shape[i] == batch[i] for shape in matrices)]
    return Call(
        operands=inputs,
        results=results,
        x_transposed=layout.x_transposed,
        w_transposed=layout.w_transposed,
        compute=arithmetic.compute,
        fast_accumulation=arithmetic.fast_accumulation
        and _may_accumulate_fast(operands, blocks, m * n),
        epilogue=_epilogue_name(problem, fusion),
        x_scale_mode=x_mode,
        w_scale_mode=w_mode,
        scalars=np.array([fusion.alpha, fusion.beta], arithmetic.accumulator),
        in_place=inputs.get("c") == results["d"] and _may_overwrite(operands["c"], inputs["c"]),
        strided_axis=_longest_axis(batch, stridable),
        max_rows=_MAX_INT8_ROWS if int8 else _MAX_ROWS,
        tuning=problem.tuning or Tuning(),
        may_time=may_time(problem.tuning),
    )


def _epilogue_fault(call: Call, device: Device) -> str | None:
    """What cuBLASLt would get wrong in this call's epilogue, if anything."""
    if "amax" in call.results and "bias" in call.operands and device.has_fault(AMAX_OF_BIAS):
        return f"{device} {AMAX_OF_BIAS.effect}"
    d = call.results["d"]
    matrices = call.operands["x"], call.operands["w"], d
    misaligned = any(x.shape[-1] * x.dtype.itemsize % ALIGNMENT != 0 for x in matrices)
    # We avoid the ReLU fault by making cuBLASLt split K, which these calls do not allow.
    unsplittable = misaligned or call.compute == "16F"
    if "relu" in call.epilogue and unsplittable and device.has_fault(RELU_NAN):
        return "the kernels for this product lose NaN in ReLU"
    rounds = misaligned and d.dtype in SIXTEEN_BIT and device.has_fault(MISALIGNED_ROUNDING)
    if rounds and call.epilogue != "default":
        return f"the kernels for misaligned rows round to {d.dtype} before the epilogue"
    return None


def _may_accumulate_fast(operands: Operands, block_scales: bool, result_size: Size) -> bool:
    """Whether FP8 may accumulate fast. It ignores what is fused, so `grad` changes no value."""
    row_scales = any(scale.varies for scale in subset(operands, "a_scale", "b_scale").values())
    if row_scales and "bias" in operands and not block_scales:
        return isinstance(result_size, int) and result_size >= _FILLS_THE_GPU
    return not block_scales


def _epilogue_name(problem: Problem, fusion: Fusion) -> str:
    """One of `call.EPILOGUES`."""
    if not fusion.complete:
        return "default"
    if "aux" in fusion.sources:
        parts = [problem.hidden_activation and problem.hidden_activation.cublaslt_derivative]
    else:
        parts = [
            problem.activation and problem.activation.cublaslt_epilogue,
            "aux" if problem.returns_preactivation else None,
            "bias" if "bias" in fusion.sources else None,
        ]
    return "_".join(map(str, filter(None, parts))) or "default"


def _may_overwrite(c: Labelled, buffer: jax.ShapeDtypeStruct) -> bool:
    """Whether the result may take the memory of the buffer for `c`."""
    # Overwriting the caller's own array would make XLA copy it first.
    is_temporary = (c.array.size, c.array.dtype) != (math.prod(buffer.shape), buffer.dtype)
    # In place, some algorithms round the product to the result's type before they add c.
    return is_temporary and buffer.dtype.itemsize >= F32.itemsize


def _longest_axis(batch: list[Size], axes: list[int]) -> int:
    lengths = [size if isinstance(size, int) else math.inf for size in batch]
    return max(axes, key=lengths.__getitem__, default=-1)


def _check_limits(call: Call) -> None:
    """Raises `NoKernel` past cuBLASLt's limits. The handler checks symbolic sizes at run time."""

    def exceeds(size: Size, limit: int) -> bool:
        return isinstance(size, int) and size > limit

    d = call.results["d"]
    for matrix in (call.operands["x"], call.operands["w"], call.operands.get("c", d), d):
        if exceeds(matrix.shape[-1] * matrix.dtype.itemsize, MAX_LENGTH):
            raise NoKernel(f"a row of {matrix.shape[-1]} {matrix.dtype} exceeds the limit of 2 GiB")
    for size in (*d.shape[:-2], *call.operands["w"].shape[-2:]):
        if exceeds(size, MAX_LENGTH):
            raise NoKernel(f"an axis of length {size} exceeds the limit of 2**31 - 1")
    splittable = "x_scale" not in call.operands and "amax" not in call.results
    if not splittable and exceeds(d.shape[-2], call.max_rows):
        raise NoKernel(f"{d.shape[-2]} rows exceed the limit of 2**30 with FP8 scales or amax")


def _workspace_bytes(call: Call, device: Device) -> int | None:
    """The workspace that suits every algorithm that may be chosen, or `None` if there is none."""
    tuning = call.tuning
    sizes = [size for buffer in call.operands.values() for size in buffer.shape]
    if device.query_workspaces is None or not all(isinstance(size, int) for size in sizes):
        return call.workspace_limit
    needs = device.workspaces(call)
    if not needs:
        return None
    if tuning.algorithm is None:
        return max(needs) if tuning.autotune else needs[0]
    if tuning.algorithm >= len(needs):
        raise ValueError(
            f"tuning.algorithm is {tuning.algorithm}, but {device} has {len(needs)} candidates for "
            f"this product. Pass an index from 0 to {len(needs) - 1}, or None."
        )
    return needs[tuning.algorithm]
