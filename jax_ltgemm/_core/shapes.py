"""Checks the shapes of `gemm`'s arguments and labels their axes."""

from collections.abc import Mapping

from jax_ltgemm._core.axes import BLOCK, UNIT, Size, batch_labels, ceil_div

Shape = tuple[Size, ...]


def label_matmul(
    shapes: Mapping[str, Shape], transpose_a: bool = False, transpose_b: bool = False
) -> tuple[dict[str, str], str]:
    """The labels of each array and of the result, by the rules of `jnp.matmul`."""
    a, b = shapes["a"], shapes["b"]
    axes = {
        "a": _matrix_axes("a", a, "mk", transpose_a),
        "b": _matrix_axes("b", b, "kn", transpose_b),
    }
    a_sizes, b_sizes = (dict(zip(axes[name], shapes[name][-2:], strict=True)) for name in "ab")
    if a_sizes["k"] != b_sizes["k"]:
        raise ValueError(
            f"a has shape {a} and b has shape {b}, so with transpose_a={transpose_a} and "
            f"transpose_b={transpose_b} the contracted axes have lengths {a_sizes['k']} and "
            f"{b_sizes['k']}. They must be equal: check the shapes and the transpose flags."
        )
    sizes = a_sizes | b_sizes
    for name in "ab":
        if (scale := f"{name}_scale") in shapes:
            axes[scale] = scale_axes(name, shapes[scale], shapes[name], axes[name])

    batch = _broadcast_batch({name: shapes[name] for name in axes if len(axes[name]) == 2})
    batch_axes = batch_labels(len(batch))
    sizes |= dict(zip(batch_axes, batch, strict=True))
    for name, matrix_axes in axes.items():
        shape = shapes[name]
        leading = shape[: len(shape) - len(matrix_axes)]
        axes[name] = broadcast_labels(leading, batch_axes, sizes) + matrix_axes

    out_axes = batch_axes + "".join(label for label in "mn" if label in sizes)
    if "c" in shapes:
        _check_c(shapes["c"], tuple(sizes[label] for label in out_axes))
        axes["c"] = broadcast_labels(shapes["c"], out_axes, sizes)
    if "bias" in shapes:
        _check_bias(shapes["bias"], sizes.get("n", 1))
        axes["bias"] = "n" if "n" in sizes else UNIT
    for name in shapes.keys() & {"alpha", "beta", "out_scale"}:
        _check_scalar(name, shapes[name])
        axes[name] = UNIT * len(shapes[name])
    return axes, out_axes


def _matrix_axes(name: str, shape: Shape, axes: str, transposed: bool) -> str:
    if not shape:
        raise ValueError(f"{name} is a scalar, but needs at least one axis. To scale, use alpha.")
    if len(shape) > 1:
        return axes[::-1] if transposed else axes
    if transposed:
        raise ValueError(
            f"transpose_{name} is set, but {name} has shape {shape} and so no two axes to swap. "
            f"Leave transpose_{name} out."
        )
    return "k"


def scale_axes(name: str, scale: Shape, operand: Shape, operand_axes: str) -> str:
    """The labels of a scale's last two axes, or of all its axes if it has one element."""
    if all(size == 1 for size in scale):
        return UNIT * len(scale)
    given = f"{name}_scale has shape {scale}"
    if len(operand) == 1:
        raise ValueError(
            f"{given}, but {name} is a vector, whose scale must be a scalar. Give both a second "
            "axis of length 1."
        )
    if len(scale) == 1:
        raise ValueError(
            f"{given}, which is ambiguous. Use scale[:, None] for the rows of a matrix and "
            "scale[None, :] for its columns."
        )
    if len(scale) != len(operand):
        raise ValueError(
            f"{given}, but needs one element or the rank of {name}, whose shape is {operand}. "
            "Add or remove leading axes of length 1."
        )
    axes = ""
    for label, size, length in zip(operand_axes, scale[-2:], operand[-2:], strict=True):
        blocks = ceil_div(length, BLOCK)
        if size not in (1, length, blocks):
            raise ValueError(
                f"{given}, but {name} has shape {operand}: along an axis of length {length} a "
                f"scale needs length 1, {length}, or {blocks} for blocks of {BLOCK}. Orient the "
                f"scale as {name} is stored."
            )
        axes += UNIT if size == 1 else label if size == length else label.upper()
    return axes


def _broadcast_batch(shapes: Mapping[str, Shape]) -> Shape:
    rank = max((len(shape) - 2 for shape in shapes.values()), default=0)
    batch = [1] * rank
    for shape in shapes.values():
        for axis, size in enumerate(shape[:-2], start=rank - len(shape[:-2])):
            if batch[axis] == 1:
                batch[axis] = size
            elif size not in (1, batch[axis]):
                given = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
                raise ValueError(
                    f"The batch axes do not broadcast: {given}. Before the last two axes, lengths "
                    "must be equal or 1."
                )
    return tuple(batch)


def broadcast_labels(shape: Shape, axes: str, sizes: Mapping[str, Size]) -> str:
    """The labels of a shape that broadcasts to `axes`."""
    pairs = zip(axes[len(axes) - len(shape) :], shape, strict=True)
    return "".join(label if size == sizes[label] else UNIT for label, size in pairs)


def _check_c(c: Shape, out: Shape) -> None:
    pairs = zip(reversed(c), reversed(out), strict=False)
    if len(c) > len(out) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"c has shape {c}, but must broadcast to the result's shape {out} without enlarging "
            "it. Reshape c, or add it after the call."
        )


def _check_bias(bias: Shape, n: Size) -> None:
    if bias != (n,):
        raise ValueError(
            f"bias has shape {bias}, but needs shape ({n},): one entry for each column of the "
            "result. Pass an addend of any other shape as c."
        )


def _check_scalar(name: str, shape: Shape) -> None:
    if any(size != 1 for size in shape):
        raise ValueError(
            f"{name} has shape {shape}, but must be a scalar. Use a_scale or b_scale for a factor "
            "per row or column, and jax.vmap for one per example."
        )
