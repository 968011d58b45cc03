"""Buffers and captured passes, which outlive a request so that the next one captures nothing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from crg_kernels import meter
from crg_kernels.ops import Kernels
from crg_kernels.runtime.fused.passes import Passes
from crg_kernels.runtime.fused.stack import Stack
from crg_kernels.runtime.interface import Needs

# Capturing a CUDA graph is slow and spare rows are free, so there row counts are padded.
PADDING_DEVICES = ("cuda",)
Region = Callable[[Kernels], None]


class Workspace(Passes):
    """One request at a time runs in it."""

    def __init__(self, stack: Stack, kernels: Kernels, key: tuple[int, tuple[int, ...], int, int]) -> None:
        batch, layers, depth, self.carry = self.key = key
        self._pads = stack.device.type in PADDING_DEVICES
        first = layers[0]
        with torch.inference_mode(False):
            dtype = kernels.activation_dtype(stack.dtype)
            super().__init__(stack, dtype, batch, first, self.padded(depth), self.carry)
        self.kernels, self.capacity = kernels, 0
        self._captured: dict[tuple[object, ...], Callable[[], None]] = {}

    def padded(self, slots: int) -> int:
        return 1 << (slots - 1).bit_length() if self._pads else slots

    def padded_carry(self, slots: int) -> int:
        return self.carry if self._pads and slots else slots

    def reserve(self, length: int, keep: int) -> None:
        """Make room for `length` cached positions, of which the first `keep` are in use."""
        grain = max(256, (1 << length.bit_length()) // 8)
        capacity = -(-length // grain) * grain
        # Only the torch backend reads the unused part, so only there does a roomy cache change anything.
        if capacity <= self.capacity <= capacity * (1 if self.kernels.name == "torch" else 8):
            return
        stack, old = self.stack, self.cache[..., :keep, :] if keep else None
        self._captured.clear()
        self.capacity, self.cache = 0, self.logits.new_empty(0)
        with torch.inference_mode(False):
            shape = (len(stack.layers), 2, self.batch, stack.kv_heads, capacity, stack.head_size)
            self.cache = torch.empty(shape, dtype=stack.dtype, device=stack.device)
            self.kinds = self.cache.new_zeros((self.batch, capacity), dtype=torch.int8)
        self.capacity = capacity
        if old is not None:
            self.cache[..., :keep, :] = old

    def run_forward(self, probes: int, gated: int, splits: bool, start: int = 0) -> None:
        start = max(start, self.first)
        region = partial(self.forward, probes=probes, gated=gated, splits=splits, start=start)
        self._run((probes, gated, splits, start), region, self.kernels.capture)

    def run_backward(self, slots: int) -> None:
        timed = meter.is_recording()
        capture = partial(_capture_timing_effects, self.kernels) if timed else self.kernels.capture
        self._run(("backward", slots, timed), partial(self.backward, slots=slots), capture)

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
    def borrow(self, batch: int, needs: Needs) -> Iterator[Workspace]:
        key = (batch, needs.layers, needs.depth, needs.carry)
        workspace = self._take(key) or Workspace(self.stack, self.kernels, key)
        yield workspace  # After an error it is dropped, in whatever state it is.
        if self.stack.device.type == "cuda":  # The next request may run on another stream.
            torch.cuda.current_stream(self.stack.device).synchronize()
        with self._lock:
            self._idle.append(workspace)

    def clear(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _take(self, key: tuple[object, ...]) -> Workspace | None:
        with self._lock:
            for workspace in reversed(self._idle):
                if workspace.key == key:
                    self._idle.remove(workspace)
                    return workspace
            if self._idle:
                self._idle.pop(0).close()
        return None


def _capture_timing_effects(
    kernels: Kernels, region: Region, device: torch.device, beside: object
) -> Callable[[], None]:
    """Capture a region in pieces, so that a profile can time the kernel that yields the effects."""
    calls: list[tuple[str, tuple[Tensor, ...]]] = []

    class Recorder:
        def __getattr__(self, name: str) -> Any:
            return lambda *arguments: calls.append((name, arguments))

    def replay(group: list[tuple[str, tuple[Tensor, ...]]], kernels: Kernels) -> None:
        for name, arguments in group:
            getattr(kernels, name)(*arguments)

    region(Recorder())  # type: ignore[arg-type]
    groups = groupby(calls, lambda call: "effects" if call[0] == "attention_backward" else "gradient")
    pieces = [(name, kernels.capture(partial(replay, list(group)), device, beside)) for name, group in groups]

    def run() -> None:
        for name, piece in pieces:
            with meter.phase(name):
                piece()

    return run
