"""Buffers and captured passes, which outlive a request so that the next one captures nothing."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from crg_kernels import meter
from crg_kernels.ops import Kernels
from crg_kernels.runtime.fused.cache import KeyValueCache
from crg_kernels.runtime.fused.passes import Passes, Sizes
from crg_kernels.runtime.fused.stack import Stack
from crg_kernels.runtime.interface import DecoderSpec

# Capturing a CUDA graph is slow and spare rows are free, so there row counts are padded.
PADDING_DEVICES = ("cuda",)
Region = Callable[[Kernels], None]


class Workspace(Passes):
    """One request at a time runs in it."""

    angle_table: Tensor  # [seat, capacity, 2, angle]: RoPE's cosines and sines.

    def __init__(self, stack: Stack, kernels: Kernels, sizes: Sizes) -> None:
        with torch.inference_mode(False):
            super().__init__(stack, kernels.activation_dtype(stack.dtype), sizes)
        self.kernels, self.capacity = kernels, 0
        self._captured: dict[tuple[object, ...], Callable[[], None]] = {}

    def padded(self, rows: int) -> int:
        return _padded(rows, self.stack)

    def reserve(self, length: int, keep: bool) -> bool:
        """Make room for `length` positions, and say whether that took new buffers."""
        grain = max(256, (1 << length.bit_length()) // 8)
        capacity = math.ceil(length / grain) * grain
        # Only the torch backend reads the unused part, so only there does a roomy cache change anything.
        is_too_roomy = self.capacity > capacity * (1 if self.kernels.name == "torch" else 8)
        if capacity <= self.capacity and (keep or not is_too_roomy):
            return False
        old = self.cache if keep else None
        self._captured.clear()
        self.capacity = 0
        vars(self).pop("cache", None)  # Its memory is free for the next, unless its entries must be kept.
        with torch.inference_mode(False):
            self.cache = KeyValueCache(self.stack, self.live, self.sizes.seats, capacity)
            self.angle_table = self.angles.new_zeros((self.sizes.seats, capacity, *self.angles.shape[1:]))
        self.capacity = capacity
        if old is not None:
            self.cache.copy_from(old)
        return True

    def reserve_ring(self, positions: int) -> None:
        if self.recurrent_cache.reserve(positions):
            self._captured.clear()

    def advance_states(self, positions: dict[int, int]) -> None:
        """Take these seats' recurrent states up to these positions."""
        cache = self.recurrent_cache
        if cache.states:
            cache.ends[list(positions)] = cache.ends.new_tensor(list(positions.values()))
            self._run(("advance",), cache.advance, self.kernels.capture)

    def run_lower_layers(self, rows: int) -> None:
        if self.first:
            rows = self.padded(rows)
            self._run(("lower", rows), partial(self.lower_layers, rows=rows), self.kernels.capture)

    def run_upper_layers(self, rows: int, start: int, splits: bool) -> None:
        rows = self.padded(rows)
        region = partial(self.upper_layers, rows=rows, start=start, splits=splits)
        self._run(("upper", rows, start, splits), region, self.kernels.capture)

    def run_backward(self, rows: int) -> None:
        rows, timed = self.padded(rows), meter.is_recording()
        capture = partial(_capture_timing_effects, self.kernels) if timed else self.kernels.capture
        self._run(("backward", rows, timed), partial(self.backward, rows=rows), capture)

    def _run(
        self, key: tuple[object, ...], region: Region, capture: Callable[..., Callable[[], None]]
    ) -> None:
        if key not in self._captured:
            self._captured[key] = capture(
                region, self.stack.device, next(iter(self._captured.values()), None)
            )
        self._captured[key]()

    def close(self) -> None:
        """Captured passes may refer back to the workspace, whose memory should not wait for the collector."""
        self._captured.clear()


class Pool:
    """The idle workspaces of one model and backend: never more than have been in use at once."""

    def __init__(self, stack: Stack, kernels: Kernels) -> None:
        self.stack, self.kernels = stack, kernels
        self._idle: list[Workspace] = []
        self._lock = threading.RLock()

    @contextmanager
    def borrow(self, spec: DecoderSpec) -> Iterator[Workspace]:
        rows = _padded(spec.probes + spec.pending, self.stack)
        pending = _padded(spec.pending, self.stack)
        sizes = Sizes(spec.seats, spec.layers, rows, pending, spec.effects)
        workspace = self._take(sizes) or Workspace(self.stack, self.kernels, sizes)
        yield workspace  # After an error it is dropped, in whatever state it is.
        if self.stack.device.type == "cuda":  # The next request may run on another stream.
            torch.cuda.current_stream(self.stack.device).synchronize()
        with self._lock:
            self._idle.append(workspace)

    def clear(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _take(self, sizes: Sizes) -> Workspace | None:
        with self._lock:
            for workspace in reversed(self._idle):
                if workspace.sizes == sizes:
                    self._idle.remove(workspace)
                    return workspace
            if self._idle:
                self._idle.pop(0).close()
        return None


def _padded(rows: int, stack: Stack) -> int:
    """Not with experts, as a spare row would have some of its own to read."""
    pads = stack.device.type in PADDING_DEVICES and not stack.graph.has_experts
    return 1 << (rows - 1).bit_length() if pads else rows


def _capture_timing_effects(
    kernels: Kernels, region: Region, device: torch.device, shares_memory_with: object
) -> Callable[[], None]:
    """Capture a region in pieces, so that a profile can time the kernel that yields the effects."""
    calls: list[methodcaller] = []
    phases: list[str] = []

    class Recorder:
        def __getattr__(self, kernel: str) -> Any:
            phases.append("effects" if kernel == "attention_backward" else "gradient")
            return lambda *args, **kwargs: calls.append(methodcaller(kernel, *args, **kwargs))

    def replay(group: list[methodcaller], kernels: Kernels) -> None:
        for call in group:
            call(kernels)

    region(Recorder())  # type: ignore[arg-type]
    pieces = []
    for phase, group in groupby(zip(phases, calls, strict=True), itemgetter(0)):
        piece = partial(replay, [call for _, call in group])
        pieces.append((phase, kernels.capture(piece, device, shares_memory_with)))

    def run() -> None:
        for name, piece in pieces:
            with meter.phase(name):
                piece()

    return run
