"""Calls that were planned for an H100 meet a table which says that this GPU has their faults."""

from unittest import mock

import numpy as np
import pytest

import jax_ltgemm as lt
from jax_ltgemm._backends import devices, known_faults
from tests.support.oracle import BF16, F32, I8, check, integers, operands

CALLS = {
    "CUB-8874": operands(16, 32, 64, I8),
    "CUB-10409": operands(16, 32, 64, BF16) | {"alpha": np.array(2, F32)},
    "6040940": operands(16, 32, 64, BF16) | {"b": integers((3, 64, 32), BF16)},
}

extension = devices.open_extension(devices.gpus()[0])
devices.current_device()
everywhere = [known_faults.Fault(each.name, each.effect) for each in known_faults.FAULTS]
with mock.patch.object(known_faults, "FAULTS", everywhere):
    extension.set_known_faults(known_faults.rows_for_extension())

with mock.patch.object(devices, "current_device", lambda: devices.ASSUMED_H100):
    for number, arguments in CALLS.items():
        with pytest.raises(Exception, match=f"{number}.*lowered for another GPU"):
            check(lt.gemm, **arguments)
    check(lt.gemm, **operands(16, 32, 64, BF16), alpha=2)
