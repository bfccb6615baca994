"""What ptxas says of our kernels. It makes slow code with no error, and differs between releases.

If it must serialise a kernel's wgmma, it leaves a numbered note. If registers run out, it spills.
"""

import dataclasses
import sys

import pytest

from jax_ltgemm._backends import devices, schedules
from tests.support import grids, kernel_variants, nvrtc
from tests.support.seeded import Draw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")

# Between them, these decide how `many_rows.cu` decodes a weight and how many registers that takes.
DECODING = ["ROWS", "X_TYPE", "CODE_TYPE", "SCALE_TYPE", "ZERO_TYPE", "SCALE_K"]


def covering(draw_variant, strength, names=None):
    """Few variants, among which every value of a macro occurs, or every pair of values."""
    variants = [draw_variant(Draw(seed)) for seed in range(300)]
    choices = {
        index: [(name, macros[name]) for name in names or macros]
        for index, (_, _, macros) in enumerate(variants)
    }
    kept = sorted(grids.cover(choices, strength, seed=0))
    return [pytest.param(*variants[i], id=f"{draw_variant.__name__}-{i}") for i in kept]


@pytest.mark.parametrize(
    ("file", "architecture", "macros"),
    covering(kernel_variants.many_rows, 2, DECODING)
    + covering(kernel_variants.grouped, 1)
    + covering(kernel_variants.grouped, 2, ["RAGGED_K", "EIGHT_BIT"])
    + covering(kernel_variants.exponentials, 2),
)
def test_a_kernel_with_wgmma_has_no_note_and_no_spill(file, architecture, macros):
    assert nvrtc.report(file, architecture, macros) == ([], 0), macros


@pytest.mark.parametrize(
    ("file", "architecture", "macros"),
    covering(kernel_variants.few_rows, 1, [*DECODING, "LAYOUT", "GAIN_TYPE", "GATED", "BLOCKS"])
    + covering(kernel_variants.quantize, 1),
)
def test_a_kernel_that_waits_for_memory_keeps_its_arrays_in_registers(file, architecture, macros):
    """These fill their registers with loads in flight, and ptxas can overshoot by a few words."""
    notes, local_bytes = nvrtc.report(file, architecture, macros)
    assert not notes and local_bytes <= 48, macros


# The shared memory that each launch asks for. ptxas itself keeps the rest below 48 KiB.
SHARED_BYTES = {
    "grouped_portable.cu": "kTiling.shared_bytes",
    "many_rows_portable.cu": "kPortableSharedBytes",
    "few_rows.cu": "WARPS * ROWS * (kStripColumns * (1 + GATED) + kSpareColumns) * 4",
}
PORTABLE = {
    kernel_variants.grouped_portable: ["A_TYPE", "STAGES", "RAGGED_K", "GATED", "RESIDUAL_TYPE"],
    kernel_variants.portable_block_scales: ["COLUMN_BLOCKS"],
    kernel_variants.portable_fast_fp8: ["DEPTH"],
    kernel_variants.many_rows_portable: ["ROWS", "LAYOUT"],
    kernel_variants.few_rows_without_clusters: ["ROWS", "GATED", "LAYOUT"],
    kernel_variants.quantize_elsewhere: ["STRAIGHT_TYPE"],
    kernel_variants.spread: [],
}


def variants_for(architecture):
    """Those that the GPU may be given. Each architecture has a seed of its own."""
    gpu = dataclasses.replace(devices.ASSUMED_H100, capability=devices.OTHER_GPUS[architecture])
    number = int(architecture[3:])

    def is_given(file, oldest, macros):
        tiling = [macros.get(name, 0) for name in ("TILE_ROWS", "TILE_COLUMNS", "DEPTH", "STAGES")]
        fits = schedules.Tiling(*tiling).shared_bytes <= gpu.shared_bytes
        return fits and int(oldest[3:]) <= number

    for draw_variant, names in PORTABLE.items():
        drawn = (draw_variant(Draw(f"{number} {seed}")) for seed in range(100))
        variants = [variant for variant in drawn if is_given(*variant)]
        choices = {i: [(x, each[2][x]) for x in names] for i, each in enumerate(variants)}
        for i in sorted(grids.cover(choices, 1, seed=0)) if variants else ():
            file, _, macros = variants[i]
            case = file, architecture, macros, gpu.shared_bytes
            yield pytest.param(*case, id=f"{architecture}-{file}-{i}")


@pytest.mark.parametrize(
    ("file", "architecture", "macros", "room"),
    [case for architecture in devices.OTHER_GPUS for case in variants_for(architecture)],
)
def test_a_kernel_fits_each_other_gpu(file, architecture, macros, room):
    """With all 255 registers in use, ptxas can overshoot by a few words, but no array may spill."""
    check = f"static_assert({SHARED_BYTES.get(file, 0)} <= {room});"
    notes, local_bytes = nvrtc.report(file, architecture, macros, check)
    assert not notes and local_bytes <= 64, macros


def test_a_note_and_a_spill_would_be_noticed():
    note = "ptxas info : (C7513) Potential Performance Loss"
    spill = "ptxas . 8 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads"
    assert nvrtc.read_log(f"{note}\n{spill}") == ([note], 8)
