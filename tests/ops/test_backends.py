"""Which backend runs."""

import sys
import warnings

import pytest
import torch

from crg_kernels.errors import BackendError, CRGWarning, InputError
from crg_kernels.ops import backends, kernels, selfcheck
from tests.ops.harness import DTYPES

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    backends.kernels.cache_clear()
    backends.choose.cache_clear()
    yield
    backends.kernels.cache_clear()
    backends.choose.cache_clear()


def choose_twice_in_every_dtype():
    """The names of the backends that `auto` gave, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = {kernels("auto", CPU, dtype).name for dtype in DTYPES * 2}
    assert all(warning.category is CRGWarning for warning in caught)
    return names, [str(warning.message) for warning in caught]


def test_auto_takes_the_extension_silently_and_draws_no_random_numbers(cpu):
    state = torch.get_rng_state()
    assert choose_twice_in_every_dtype() == ({"cpu"}, [])
    assert torch.equal(torch.get_rng_state(), state)


def test_the_self_check_passes(target):
    for dtype in DTYPES[2:] if target.interpreted else DTYPES:
        assert selfcheck.check(target.kernels, target.device, dtype) is None


def _crash(*args):
    raise RuntimeError("the driver is too old")


@pytest.mark.parametrize(
    ("swiglu", "reason"),
    [
        (lambda self, gate, up, out: None, "its swiglu differs"),
        (lambda self, gate, up, out: out.fill_(float("nan")), "its swiglu differs"),
        (lambda self, gate, up, out: out.copy_(gate * up), "its swiglu differs"),
        (_crash, "the driver is too old"),
    ],
    ids=["idle", "nan", "wrong", "crash"],
)
def test_auto_leaves_a_faulty_backend_with_one_warning(cpu, swiglu, reason, monkeypatch):
    monkeypatch.setattr(type(cpu.kernels), "swiglu", swiglu)
    names, [message] = choose_twice_in_every_dtype()
    assert names == {"torch"}
    assert reason in message


def test_without_the_extension_auto_warns_once_and_its_name_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "crg_kernels.ops.cpu", None)
    names, [message] = choose_twice_in_every_dtype()
    assert names == {"torch"}
    assert "compiler" in message
    with pytest.raises(BackendError, match="not installed"):
        kernels("cpu", CPU, torch.float32)


def test_auto_gives_fp64_to_torch_silently():
    with warnings.catch_warnings(action="error"):
        assert kernels("auto", CPU, torch.float64).name == "torch"


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize(("device", "dtype"), [("meta", torch.float32), ("cpu", torch.float64)])
def test_a_named_backend_never_falls_back(backend, device, dtype):
    with pytest.raises(BackendError, match=f"backend='{backend}' cannot run"):
        kernels(backend, torch.device(device), dtype)


def test_an_unknown_backend_is_refused():
    with pytest.raises(InputError, match="backend must be one of"):
        kernels("cuda", CPU, torch.float32)


def test_a_capture_refuses_a_kernel_that_the_backend_lacks(cpu, monkeypatch):
    monkeypatch.delattr(type(cpu.kernels), "swiglu")
    x = torch.ones(1, 4)
    with pytest.raises(BackendError, match="no swiglu kernel"):
        cpu.kernels.capture(lambda kernels: kernels.swiglu(x, x, x), CPU)
