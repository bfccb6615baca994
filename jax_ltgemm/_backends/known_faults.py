"""The one table of cuBLASLt's known faults, by GPU and cuBLAS version.

The planner asks it before it emits a call. The extension gets a copy, with which it guards each
algorithm and refuses an exported call that was planned for another GPU or library.

These are the guards. Algorithms are named by cuBLASLt's IDs. To *split K* is to sum parts of it in
parallel, and then add the parts.

    uneven_split         Algorithm 66 splits K only by a divisor. If the result is small, a long,
                         odd K is padded so that it has divisors.
    split_amax           K is not split when amax is fused.
    amax_of_bias         XLA applies the epilogue.
    relu_nan             Algorithms 20, 21, 23 and 24 split K at least in two, because the kernel
                         that adds the parts keeps NaN. Where they cannot, XLA applies the ReLU.
    misaligned_rounding  XLA applies the bias and GELU to a float32 product.

The next are for GPUs, versions and settings that we have never run on. All but the last are tested
by lowering for mocked devices.

    int8                      int8 is multiplied exactly in bfloat16.
    relu_nan_in_main_kernels  cuBLASLt fuses the bias, and XLA applies the ReLU.
    device_scalars            XLA applies a traced alpha or beta.
    shared_batch              Each product of such a batch is launched separately.
    long_vectors              XLA runs matrix-vector products.
    mps_clusters              Algorithm 66's clusters of four or more blocks are dropped under MPS.

Two guards need no row. The parts of a split K are added only in the compute type, as they would
round and overflow in the result's. And an `sm_count` below 8 counts as 8, as the heuristic can
divide by zero when it plans for one multiprocessor.

`tensor_memory` has no guard, because dropping algorithm 66 would leave no fast kernel.

If the guards leave no algorithm, we ask again without splitting K. Lowering then tries fusing less,
ignoring `sm_count`, and XLA. A call that was lowered with symbolic sizes or no GPU raises instead.
"""

import dataclasses
from collections.abc import Collection

# A compute capability such as (9, 0), or a cuBLAS version such as (13, 1, 0).
Version = tuple[int, ...]
# From the first version up to, but not including, the second.
Ranges = tuple[tuple[Version, Version], ...]

_FIRST, _NEVER = (0, 0, 0), (99, 0, 0)
_ALL_VERSIONS: Ranges = ((_FIRST, _NEVER),)
_ALL_GPUS: Ranges = (((0, 0), (99, 0)),)
_BLACKWELL: Ranges = (((10, 0), (13, 0)),)
_DATA_CENTRE_BLACKWELL: Ranges = (((10, 0), (12, 0)),)
_GEFORCE_BLACKWELL: Ranges = (((12, 0), (12, 1)),)
_GEFORCE_BLACKWELL_AND_SPARK: Ranges = (((12, 0), (13, 0)),)
_BEFORE_HOPPER: Ranges = (((0, 0), (9, 0)),)


@dataclasses.dataclass(frozen=True)
class Fault:
    """A fault. Those that we found ourselves, or whose fix is unconfirmed, cover all versions.

    Attributes:
        name: What the extension knows it by.
        effect: Completes the sentence "On this GPU, this cuBLAS ...". It ends in NVIDIA's number
            for the fault, if there is one.
        guarded: We avoid it. Otherwise we warn.
    """

    name: str
    effect: str
    gpus: Ranges = _ALL_GPUS
    versions: Ranges = _ALL_VERSIONS
    guarded: bool = True

    def affects(self, capability: Version, cublas: Version) -> bool:
        return _within(capability, self.gpus) and _within(cublas, self.versions)


INT8 = Fault("int8", "can sum int8 products wrongly (CUB-8874)", versions=((_FIRST, (13, 0, 2)),))
SHARED_BATCH = Fault(
    "shared_batch",
    "can read out of bounds when a strided batch shares a matrix (6040940)",
    _GEFORCE_BLACKWELL_AND_SPARK,
    (((13, 1, 0), (13, 6, 1)),),
)
DEVICE_SCALARS = Fault(
    "device_scalars",
    "can read a traced alpha or beta too early (CUB-10409)",
    _BLACKWELL,
    (((13, 1, 0), (13, 6, 1)),),
)
RELU_NAN = Fault("relu_nan", "turns NaN into 0 in the ReLU of its older kernels")
# The guard for RELU_NAN splits K, which suits only the small products that those kernels get on
# other GPUs.
RELU_NAN_IN_MAIN_KERNELS = Fault(
    "relu_nan_in_main_kernels",
    "runs large products in kernels whose ReLU can turn NaN into 0",
    _BEFORE_HOPPER + _GEFORCE_BLACKWELL_AND_SPARK,
)
MISALIGNED_ROUNDING = Fault("misaligned_rounding", "rounds misaligned rows before the epilogue")
# The rows of a tile that lie past the result's end are not stored, but they do hold the bias.
AMAX_OF_BIAS = Fault("amax_of_bias", "can take the amax of the bias alone, in rows past the result")
# The planner avoids it. But the extension does not refuse a call that was exported elsewhere.
LONG_VECTORS = Fault(
    "long_vectors",
    "can get huge matrix-vector products wrong (CUB-10445)",
    _GEFORCE_BLACKWELL_AND_SPARK,
    (((13, 6, 0), (13, 6, 1)),),
    guarded=False,
)

FAULTS = (
    INT8,
    SHARED_BATCH,
    DEVICE_SCALARS,
    RELU_NAN,
    RELU_NAN_IN_MAIN_KERNELS,
    MISALIGNED_ROUNDING,
    AMAX_OF_BIAS,
    # The extension alone guards against these three, when it lists algorithms.
    Fault("uneven_split", "can sum wrongly when it splits K unevenly (6580689)"),
    Fault("split_amax", "can leave amax at 0 when it splits K"),
    Fault("mps_clusters", "can go wrong with large clusters under MPS (6862950)"),
    Fault(
        "tensor_memory",
        "can give wrong results beside other kernels that use tensor memory (5807900)",
        _DATA_CENTRE_BLACKWELL,
        (
            ((12, 8, 0), (12, 8, 5)),
            ((12, 9, 0), (12, 9, 2)),
            ((13, 0, 0), (13, 1, 1)),
            ((13, 2, 0), (13, 2, 2)),
        ),
        guarded=False,
    ),
    Fault(
        "geforce_fp8",
        "can fail to run FP8 products (CUB-9487)",
        _GEFORCE_BLACKWELL,
        ((_FIRST, (13, 2, 0)),),
        guarded=False,
    ),
    Fault(
        "illegal_access",
        "can make illegal memory accesses (5846563)",
        _GEFORCE_BLACKWELL_AND_SPARK,
        ((_FIRST, (13, 3, 0)),),
        guarded=False,
    ),
    LONG_VECTORS,
)


def warning_for(capabilities: Collection[Version], cublas: Version) -> str | None:
    """Names the faults that have no guard, and the next cuBLAS that has none of them."""

    def unguarded(version: Version) -> list[Fault]:
        found = (f for f in FAULTS if any(f.affects(each, version) for each in capabilities))
        return [fault for fault in found if not fault.guarded]

    if not (faults := unguarded(cublas)):
        return None
    fixes = (end for fault in FAULTS for _, end in fault.versions)
    fixed = min(version for version in fixes if version > cublas and not unguarded(version))
    package = "nvidia-cublas-cu12" if fixed[0] == 12 else "nvidia-cublas"
    extra = f", with jax_ltgemm's cuda{fixed[0]} extra" if fixed[0] != cublas[0] else ""
    return (
        f"{', and '.join(fault.effect for fault in faults)}. Install cuBLAS {dotted(fixed)}"
        f'{extra}: pip install "{package}=={dotted(fixed)}.*"'
    )


def rows_for_extension() -> list[tuple[str, list[tuple[int, int]], list[tuple[int, int]], str]]:
    """The table, with capabilities and versions as the integers that NVIDIA's libraries give."""

    def encode(ranges: Ranges, base: int) -> list[tuple[int, int]]:
        def number(version: Version) -> int:
            return sum(part * base**power for power, part in enumerate(reversed(version)))

        return [(number(first), number(end)) for first, end in ranges]

    remedy = "The call was lowered for another GPU or cuBLAS: lower or export it on this machine"
    return [
        (f.name, encode(f.gpus, 10), encode(f.versions, 100), f"this cuBLAS {f.effect}. {remedy}")
        for f in FAULTS
    ]


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _within(version: Version, ranges: Ranges) -> bool:
    return any(first <= version < end for first, end in ranges)
