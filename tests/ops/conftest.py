import os

import pytest
import torch

from crg_kernels.ops import Kernels
from tests.ops.harness import Target

CPU = torch.device("cpu")

try:
    from crg_kernels.ops.cpu import INSTRUCTION_SETS, CpuKernels
except ImportError:
    INSTRUCTION_SETS = []

CPU_BACKENDS = [f"cpu-{name}" for name in INSTRUCTION_SETS or ["missing"]]


def _target(name):
    if name == "torch":
        return Target(Kernels(), CPU)
    if name == "triton":
        pytest.importorskip("triton", reason="Triton is installed only on Linux")
        from crg_kernels.ops.triton import INTERPRETED, TritonKernels

        return Target(TritonKernels(), CPU if INTERPRETED else torch.device("cuda", 0))
    if not INSTRUCTION_SETS:
        if os.environ.get("CRG_TEST_WITHOUT_EXTENSION") == "1":
            pytest.skip("CRG_TEST_WITHOUT_EXTENSION=1")
        pytest.fail("The C++ extension is not built. Build it, or set CRG_TEST_WITHOUT_EXTENSION=1.")
    return Target(CpuKernels(name.removeprefix("cpu-")), CPU)


@pytest.fixture(scope="session", params=["torch", "triton", *CPU_BACKENDS])
def target(request):
    """Every backend, on every instruction set that this processor has."""
    return _target(request.param)


@pytest.fixture(scope="session", params=CPU_BACKENDS)
def cpu(request):
    return _target(request.param)


@pytest.fixture(scope="session", params=["torch", "triton", CPU_BACKENDS[0]])
def named(request):
    """Every backend as `backend=` selects it."""
    return _target(request.param)


@pytest.fixture(scope="session")
def triton_target():
    return _target("triton")
