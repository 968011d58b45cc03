"""A CUDA device for machines that have none. It holds real values, and refuses to mix with the CPU.

Its tensors are CPU tensors whose memory is marked, and which say that they are on `cuda:0`. Its graphs
record operations without their effects, and replay them with the same tensors and numbers.
"""

import collections
import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from crg_kernels.ops.triton import launcher

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__"}
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "grad", "_has_compatible_shallow_copy_type"}
PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def is_on_device(x):
    return getattr(x.untyped_storage(), "is_simulated", False)


def mark(result):
    for x in tensors_in(result):
        x.untyped_storage().is_simulated = True
    return result


class Device(TorchFunctionMode):
    """`counts` has the host's reads, its other waits, the captures, the replays and the eager operations."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()
        self.capturing = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        operands = tensors_in(args, kwargs)
        on_device = any(map(is_on_device, operands))
        if name == "__get__":
            found = PROPERTIES.get(getattr(func.__self__, "__name__", "")) if on_device else None
            return func(*args) if found is None else found
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU if on_device else kwargs["device"]
            self.counts["eager"] += on_device and not operands and self.capturing is None
        elif on_device:
            self._check(name, operands, args, kwargs)
        if on_device and name in ("tensor", "new_tensor"):
            self._wait("transfers")
        if name == "mm" and kwargs.pop("out_dtype", None):
            args = [x.float() for x in args]
        result = func(*args, **kwargs)
        return mark(result) if on_device and name != "copy_" else result

    def _check(self, name, operands, args, kwargs):
        from_host = [x for x in operands if x.ndim and not is_on_device(x)]
        is_indexing = name in ("__getitem__", "__setitem__")
        if from_host and (name not in MAY_MIX or (name == "__getitem__" and not is_on_device(args[0]))):
            raise RuntimeError(f"{name} got tensors on both cuda:0 and the CPU.")
        if name in READS:
            self._wait("reads")
        elif (from_host and not kwargs.get("non_blocking")) or (
            is_indexing
            and any(isinstance(x, list) for x in (args[1] if type(args[1]) is tuple else [args[1]]))
        ):
            self._wait("transfers")

    def _moved(self, name, x, *args, copy=False, **kwargs):
        device, dtype, non_blocking = {"cpu": CPU, "cuda": CUDA}.get(name), None, False
        if name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], torch.Tensor) and is_on_device(args[0]):
                device = CUDA
        to_device = is_on_device(x) if device is None else device.type == "cuda"
        crosses = to_device != is_on_device(x)
        if crosses and not (to_device and non_blocking):
            self._wait("transfers" if to_device else "reads")
        layout = kwargs.get("memory_format", torch.preserve_format)
        result = x.to(dtype or x.dtype, copy=copy or crosses, memory_format=layout)
        return mark(result) if to_device else result

    def _wait(self, kind):
        assert self.capturing is None, "The host waited for the device during a capture."
        self.counts[kind] += 1


class Launches(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, graph = kwargs or {}, self._device.capturing
        if func.is_view:
            return func(*args, **kwargs)
        if graph is None:
            self._device.counts["eager"] += any(map(is_on_device, tensors_in(args, kwargs)))
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            graph.steps.append(lambda: func(*args, **kwargs))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)

        def step():
            for old, new in zip(tensors_in(result), tensors_in(func(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        graph.steps.append(step)
        return result


@contextlib.contextmanager
def on_the_device():
    """For what stands for the device's own work."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        yield


@contextlib.contextmanager
def simulated_cuda():
    device = Device()

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.steps, self._pool, device.capturing = [], pool or object(), self
            device.counts["captures"] += 1
            device.counts["pools"] += pool is None

        def capture_end(self):
            device.capturing = None

        def pool(self):
            return self._pool

        def replay(self):
            device.counts["replays"] += 1
            with on_the_device():
                for step in self.steps:
                    step()

    def launch(kernels, kernel, grid, _, *args, **meta):
        assert all(map(is_on_device, tensors_in(args))), f"{kernel} got a tensor on the CPU."
        if device.capturing:
            device.capturing.steps.append(lambda: kernel[grid](*args, **meta))
        else:
            with on_the_device():
                kernel[grid](*args, **meta)

    def anywhere(_):
        return contextlib.nullcontext()

    stream, generator = SimpleNamespace(synchronize=lambda: None), torch.Generator
    cuda = {"device": anywhere, "stream": anywhere, "Stream": object, "current_stream": lambda _: stream}
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=Graph, is_current_stream_capturing=lambda: False, **cuda),
        mock.patch.multiple(launcher.Launcher, launch=launch, compile=lambda *_: None),
        mock.patch.object(launcher, "_cuda_card", return_value=launcher._INTERPRETER),
        mock.patch("crg_kernels.ops.graphs._unused", collections.defaultdict(list)),
        mock.patch("torch.accelerator.synchronize"),
        mock.patch("torch.Generator", side_effect=lambda *_: generator()),
        device,
        Launches(device),
    ):
        yield device


def moved(model):
    """Its memory is the device's from now on."""
    mark([*model.parameters(), *model.buffers()])
    return model
