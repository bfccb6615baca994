"""What ptxas says of our kernels. It makes slow code with no error, and differs between releases.

If it must serialise a kernel's wgmma, it leaves a numbered note. If registers run out, it spills.
The variants are those for Hopper, on which the kernels' use of registers was tuned.
"""

import sys

import pytest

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


def test_a_note_and_a_spill_would_be_noticed():
    note = "ptxas info : (C7513) Potential Performance Loss"
    spill = "ptxas . 8 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads"
    assert nvrtc.read_log(f"{note}\n{spill}") == ([note], 8)
