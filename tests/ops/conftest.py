import os
from importlib.util import find_spec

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


@pytest.fixture(scope="session", autouse=True)
def _interpreter():
    if find_spec("triton") is None:
        yield
        return
    from triton.runtime import interpreter

    with pytest.MonkeyPatch.context() as patch:
        _allow_runtime_ranges(interpreter, patch)
        _patch_once_a_launch(interpreter, patch)
        yield


def _allow_runtime_ranges(interpreter, patch):
    """In range(), Triton 3.6's interpreter takes int() of a one-element array, which NumPy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)


def _patch_once_a_launch(interpreter, patch):
    """The interpreter spends half its time patching triton.language again on every call of a helper."""
    launch, patch_language, done = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def fresh_launch(*args, **kwargs):
        done.clear()
        return launch(*args, **kwargs)

    def patch_if_new(function):
        if function.__module__ in done:
            return None
        done.add(function.__module__)
        return patch_language(function)

    patch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
    patch.setattr(interpreter, "_patch_lang", patch_if_new)
