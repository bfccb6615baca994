"""What cuBLASLt can fuse into a product without changing its meaning.

We fuse either the whole epilogue, or only the scales that vary along K. Nothing in between is worth
having: once XLA must make a pass over the result, it applies the rest of the epilogue at no cost.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jax_ltgemm._backends.cublaslt.call import ScaleMode
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.known_faults import DEVICE_SCALARS
from jax_ltgemm._backends.layout import Layout
from jax_ltgemm._core.axes import BLOCK, flat_size
from jax_ltgemm._core.dtypes import (
    BF16,
    COMPLEX,
    E4M3,
    F16,
    F32,
    F64,
    FLOAT16_MAX,
    FP8,
    I32,
    at_least_f32,
    can_represent,
)
from jax_ltgemm._core.problem import FACTORS, Operands, Problem, block_size, has_out_scale, sizes_of
from jax_ltgemm._core.reference import scaled_along_k

Sources = dict[str, tuple[str, ...]]
ScaleModes = tuple[ScaleMode, ScaleMode]

_SCALARS: ScaleModes = ("scalar", "scalar")
_VECTORS: ScaleModes = ("vector", "vector")

# Row scales take a launch for each element of a batch. A launch lasts about as long as an FP8
# product of this size, so for more than a few of those it is faster to scale afterwards.
_LAUNCH_FLOPS = 4e9
_FEW_LAUNCHES = 8

_AUX_ALIGNMENT = 8  # Elements in a row.
_SMALLEST_FLOAT32 = 2.0**-126


@dataclasses.dataclass(frozen=True)
class Fusion:
    """The work that one call does besides the product.

    Attributes:
        complete: The call computes the final results. Otherwise the epilogue follows in JAX.
        sources: For each of the call's buffers except `x` and `w`, the operands that are multiplied
            together to fill it.
        alpha, beta, d_scale: The factors that are Python numbers.
        reason: Why it is not complete.
    """

    complete: bool
    d_dtype: np.dtype
    sources: Sources
    scale_modes: ScaleModes = _SCALARS
    bias_dtype: np.dtype | None = None
    c_dtype: np.dtype | None = None
    alpha: complex = 1
    beta: complex = 0
    d_scale: complex = 1
    reason: str = ""

    @property
    def applied(self) -> set[str]:
        """The operands that the call takes, besides `a` and `b`."""
        return {name for names in self.sources.values() for name in names}


class _Unfusable(Exception):
    """The whole epilogue cannot be fused. The message says why."""


def fusions(
    problem: Problem, operands: Operands, layout: Layout, device: Device
) -> Iterator[Fusion]:
    """The ways to run the problem, best first. There are none if it must be dequantised first."""
    modes = _scale_modes(problem, operands, layout, device)
    reason = ""
    try:
        yield _complete(problem, operands, layout, modes, device)
    except _Unfusable as obstacle:
        reason = str(obstacle)

    bare = Fusion(False, problem.arithmetic.accumulator, {}, reason=reason)
    if not scaled_along_k(problem, operands):
        yield bare
    elif modes:
        sources = _scale_sources(operands, layout, modes)
        yield dataclasses.replace(bare, sources=sources, scale_modes=modes)


def _refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise _Unfusable(reason)


def is_many_small_products(operands: Operands, layout: Layout) -> bool:
    sizes = sizes_of(operands)
    count = flat_size("".join(layout.batch), sizes)
    flops = 2 * flat_size(layout.rows + layout.columns + layout.k_axes, sizes)
    return isinstance(count * flops, int) and count > _FEW_LAUNCHES and flops < _LAUNCH_FLOPS


def _varies(operands: Operands, *names: str) -> set[str]:
    return {label for name in names if name in operands for label in operands[name].varies}


def _present(operands: Operands, *names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name in operands)


def _scale_modes(
    problem: Problem, operands: Operands, layout: Layout, device: Device
) -> ScaleModes | None:
    """How cuBLASLt would apply `a_scale` and `b_scale`, if it can."""
    x_scale, w_scale = f"{layout.x}_scale", f"{layout.w}_scale"
    if not _varies(operands, x_scale, w_scale):
        return _SCALARS
    if not device.has_row_and_block_scales or problem.arithmetic.dtypes[0] not in FP8:
        return None

    shared = {*"".join(layout.batch), *layout.k_axes}
    if _varies(operands, x_scale) - shared - set(layout.rows):
        return None
    if _varies(operands, w_scale) - shared - set(layout.columns):
        return None
    if not scaled_along_k(problem, operands):
        return _VECTORS

    x_axes, w_axes = (
        operands[s].non_unit_axes if s in operands else "" for s in (x_scale, w_scale)
    )
    # Along K, cuBLASLt takes only blocks of 128 of a single axis.
    if len(layout.k_axes) != 1 or layout.k_axes in x_axes + w_axes or block_size(operands) != BLOCK:
        return None
    # At most one side may have square blocks; the other's are repeated for each row.
    if len(layout.columns) == 1 and layout.columns not in w_axes:
        return ("1x128", "128x128")
    if len(layout.rows) == 1 and layout.rows not in x_axes:
        return ("128x128", "1x128")
    return ("1x128", "1x128")


def _scale_sources(operands: Operands, layout: Layout, modes: ScaleModes) -> Sources:
    sources = {
        "x_scale": _present(operands, f"{layout.x}_scale"),
        "w_scale": _present(operands, f"{layout.w}_scale"),
    }
    # A missing scalar is left out. The other modes need both scales, if only as ones.
    return {name: names for name, names in sources.items() if names or modes != _SCALARS}


def _complete(
    problem: Problem, operands: Operands, layout: Layout, modes: ScaleModes | None, device: Device
) -> Fusion:
    """The fusion of the whole epilogue. Raises `_Unfusable` if there is none."""
    if modes is None:
        dtype = problem.arithmetic.dtypes[0]
        if problem.dtypes[0] in FP8 and dtype not in FP8:
            raise _Unfusable(f"precision={problem.precision} converts the FP8 operands to {dtype}")
        raise _Unfusable(f"{device} has no such scales for {dtype}")
    _refuse_if(
        modes == _VECTORS and is_many_small_products(operands, layout),
        "row scales would take a launch for each small product",
    )
    out = problem.out_dtype
    _refuse_if(out not in _result_dtypes(problem, modes), f"no fast kernel writes {out} here")
    _check_epilogue(problem, operands, layout)
    if problem.returns_preactivation or "out_preactivation" in operands:
        _check_aux(problem, operands, layout)
    addends = {name: operands[name].array.dtype for name in _present(operands, "c", "bias")}
    c_dtype, bias_dtype = _addend_dtypes(problem, addends)
    _refuse_if(
        "c" in addends and not can_represent(c_dtype, addends["c"]),
        f"c would be rounded to {c_dtype}",
    )
    _refuse_if(
        "bias" in addends and not _bias_fits(addends["bias"], bias_dtype, problem),
        f"the bias would be rounded to {bias_dtype}",
    )

    sources: Sources = {name: (name,) for name in addends}
    if "out_preactivation" in operands:
        sources["aux"] = ("out_preactivation",)
    sources |= _factor_sources(problem, operands, layout, modes)
    folded = 1 if out in FP8 else problem.out_scale
    alpha, beta = problem.alpha * folded, problem.beta * folded if "c" in addends else 0

    compute = problem.arithmetic.compute
    _refuse_if(
        compute == "16F" and ("alpha" in sources or not all(map(_is_float16, (alpha, beta)))),
        "float16 accumulation would round alpha and beta",
    )
    _refuse_if(
        compute == "32I" and (sources or alpha != 1 or problem.activation),
        "int8 kernels have no epilogue",
    )
    # As BLAS allows, some kernels leave out the product if alpha is 0. We have seen it in float32.
    _refuse_if(
        alpha == 0 or ("alpha" in sources and problem.arithmetic.dtypes[0] == F32),
        "a factor of 0 would make cuBLASLt skip the product, and lose a NaN in it",
    )
    _refuse_if(
        "alpha" in sources and device.has_fault(DEVICE_SCALARS), f"{device} {DEVICE_SCALARS.effect}"
    )
    return Fusion(True, out, sources, modes, bias_dtype, c_dtype, alpha, beta, problem.out_scale)


def _addend_dtypes(problem: Problem, given: dict[str, np.dtype]) -> tuple[np.dtype, np.dtype]:
    """The types that cuBLASLt wants for `c` and for the bias."""
    out = problem.out_dtype
    if out in FP8:
        shared = F16 if given.get("c", given.get("bias", BF16)) == F16 else BF16
        return shared, shared
    return out, BF16 if out == F32 and problem.arithmetic.dtypes[0] in FP8 else out


def _factor_sources(
    problem: Problem, operands: Operands, layout: Layout, modes: ScaleModes
) -> Sources:
    """Where the scales, and any alpha, beta and `out_scale` on the device, enter the call."""
    sources: Sources = {}
    alphas, betas = _present(operands, *FACTORS), _present(operands, "beta")
    if problem.arithmetic.dtypes[0] in FP8:
        sources, alphas = _scale_sources(operands, layout, modes), _present(operands, "alpha")
        if alphas and not betas:
            # An alpha on the device would force beta there too. That needs a C buffer, and an FP8
            # result cannot serve as C. So we fold alpha into a scale.
            sources["x_scale"], alphas = sources.get("x_scale", ()) + alphas, ()

    out_scales = _present(operands, "out_scale")
    if problem.out_dtype not in FP8:
        alphas, betas = alphas + out_scales, betas + out_scales
    elif has_out_scale(problem, operands):
        sources["d_scale"] = out_scales

    if alphas or betas:
        sources |= {"alpha": alphas, "beta": betas if "c" in operands else ()}
    return sources


def _may_zero_beta(problem: Problem, operands: Operands) -> bool:
    """Whether `beta * out_scale`, which cuBLASLt takes as its beta, can be 0 or underflow."""
    return "out_scale" in operands or abs(problem.beta * problem.out_scale) < _SMALLEST_FLOAT32


def _result_dtypes(problem: Problem, modes: ScaleModes) -> tuple[np.dtype, ...]:
    compute, dtypes = problem.arithmetic.compute, problem.arithmetic.dtypes
    if compute == "32I":
        return (I32,)  # int8 to float32 exists, but is 40 times slower.
    if dtypes[0] not in FP8:
        return (dtypes[0],) if compute == "16F" else (dtypes[0], at_least_f32(*dtypes))
    return (BF16, F16, F32, *((E4M3, *dtypes) if modes == _SCALARS else ()))


def _check_epilogue(problem: Problem, operands: Operands, layout: Layout) -> None:
    out, activation = problem.out_dtype, problem.activation
    epilogue = activation or "bias" in operands
    _refuse_if(
        activation and not activation.cublaslt_epilogue, f"cuBLASLt has no {activation} epilogue"
    )
    _refuse_if(
        _varies(operands, "alpha", "beta", "out_scale")
        or _varies(operands, "c", "out_preactivation") - set(layout.result_axes)
        or _varies(operands, "bias") - {*"".join(layout.batch), *layout.columns},
        "an argument varies along an axis where cuBLASLt takes one value",
    )
    _refuse_if(
        problem.amax_axes is not None and (out not in FP8 or layout.batch or problem.amax_axes),
        "cuBLASLt takes the amax only of a single FP8 result",
    )
    # For other result types out_scale is folded into alpha and beta, so nothing may come between.
    _refuse_if(
        out not in FP8 and epilogue and has_out_scale(problem, operands),
        "only an FP8 result can be scaled after a bias or an activation",
    )
    _refuse_if(
        out not in FP8 and "c" in operands and _may_zero_beta(problem, operands),
        "an out_scale of 0 would make cuBLASLt skip c, and lose a NaN in it",
    )
    _refuse_if(out in COMPLEX and epilogue, "complex kernels have no bias or activation")
    _refuse_if(
        out == F64 and activation and activation.cublaslt_epilogue == "gelu",
        "cuBLASLt's GELU is right to only ten digits",
    )


def _check_aux(problem: Problem, operands: Operands, layout: Layout) -> None:
    """Checks that cuBLASLt can write GELU's argument to `aux`, or read it for the derivative."""
    out, arithmetic = problem.out_dtype, problem.arithmetic
    read = (operands[name].array.dtype for name in _present(operands, "out_preactivation"))
    _refuse_if(
        {out, arithmetic.dtypes[0], *read} not in ({BF16}, {F16}, {F32})
        or arithmetic.compute == "16F",
        "cuBLASLt has no GELU derivative for these types",
    )
    _refuse_if(
        "out_preactivation" in operands and out == F32,
        "cuBLASLt's GELU derivative is right to only five digits",
    )
    _refuse_if(
        flat_size(layout.columns, sizes_of(operands)) % _AUX_ALIGNMENT != 0,
        f"GELU's derivative needs n to be a multiple of {_AUX_ALIGNMENT}",
    )


def _bias_fits(given: np.dtype, needed: np.dtype, problem: Problem) -> bool:
    return can_represent(needed, given) or (
        given in (F32, F64) and needed == rounded_bias_dtype(problem)
    )


def rounded_bias_dtype(problem: Problem) -> np.dtype:
    """The type that a bias may be rounded to. Never float16, where a mask of -1e9 overflows."""
    return BF16 if problem.out_dtype in (BF16, *FP8) else at_least_f32(problem.out_dtype)


def _is_float16(value: complex) -> bool:
    return abs(value) <= FLOAT16_MAX and float(np.float16(value.real)) == value
