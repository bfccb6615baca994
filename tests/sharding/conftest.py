"""Every test here lowers as for a GPU, and `launch` records its calls of cuBLASLt."""

from unittest import mock

import pytest

from tests.support import emulated_cublaslt
from tests.support.emulation import planner_on_the_cpu


@pytest.fixture(autouse=True)
def launch():
    spy = mock.Mock(wraps=emulated_cublaslt.launch_traced)
    with planner_on_the_cpu(spy):
        yield spy
