"""Lends workspaces to requests, and keeps them in between, so that a kind of call is captured once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from crg_kernels.ops import Kernels
from crg_kernels.ops.graphs import GraphMemory
from crg_kernels.ops.precision import wide_dtype
from crg_kernels.ops.replays import Replays
from crg_kernels.runtime.fused.passes import Sizes
from crg_kernels.runtime.fused.stack import Stack
from crg_kernels.runtime.fused.workspace import Workspace, padded
from crg_kernels.runtime.interface import DecoderSpec

_MOST_WORKSPACES = 8  # Of one lane. The one that has been idle longest goes first.


class Lane:
    """What one request at a time works in. Its workspaces take turns, so they share the large memories."""

    def __init__(self, stack: Stack, kernels: Kernels) -> None:
        self.stack, self.kernels = stack, kernels
        self.graph_memory = GraphMemory()
        self.replays = Replays(stack.device, self.graph_memory)
        self.workspaces: dict[Sizes, Workspace] = {}  # In the order of their latest use.
        self._cache_memory: Tensor | None = None

    def workspace(self, sizes: Sizes) -> Workspace:
        workspace = self.workspaces.pop(sizes, None)
        if workspace is None:
            if len(self.workspaces) == _MOST_WORKSPACES:
                self.workspaces.pop(next(iter(self.workspaces))).forget_cache()
            workspace = Workspace(self.stack, self.kernels, sizes, self.graph_memory, self.cache_memory)
        self.workspaces[sizes] = workspace
        return workspace

    def cache_memory(self, elements: int) -> Tensor:
        """For keys and values. If it has to grow, every workspace loses its cache."""
        if self._cache_memory is None or len(self._cache_memory) < elements:
            self._forget_caches()
            self._cache_memory = torch.empty(elements, dtype=self.stack.dtype, device=self.stack.device)
        return self._cache_memory[:elements]

    def close(self) -> None:
        """Workspaces refer back to the lane, and their memory should not wait for the collector."""
        self._forget_caches()
        self.workspaces.clear()
        self.replays.clear()

    def _forget_caches(self) -> None:
        for workspace in self.workspaces.values():
            workspace.forget_cache()
        self._cache_memory = None


class Pool:
    """The idle lanes of one model and backend: never more than have been in use at once."""

    def __init__(self, stack: Stack, kernels: Kernels) -> None:
        self.stack, self.kernels = stack, kernels
        self.idle: list[Lane] = []
        self._lock = threading.RLock()

    @contextmanager
    def borrow(self, spec: DecoderSpec) -> Iterator[Workspace]:
        sizes = self._sizes(spec)
        lane = self._take(sizes)
        try:
            with lane.replays.in_use():
                yield lane.workspace(sizes)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            lane.close()
            raise
        finally:  # A request that is cancelled leaves nothing that the next one reads.
            if lane.workspaces:
                self._put_back(lane)

    def clear(self) -> None:
        with self._lock:
            while self.idle:
                self.idle.pop().close()

    def _sizes(self, spec: DecoderSpec) -> Sizes:
        stack = self.stack
        dtype = wide_dtype(stack.dtype) if spec.in_fp32 else self.kernels.activation_dtype(stack.dtype)
        rows, pending = padded(spec.probes + spec.pending, stack), padded(spec.pending, stack)
        return Sizes(spec.seats, spec.layers, rows, pending, spec.effects, dtype)

    def _take(self, sizes: Sizes) -> Lane:
        with self._lock:
            if not self.idle:
                return Lane(self.stack, self.kernels)
            lane = max(reversed(self.idle), key=lambda lane: sizes in lane.workspaces)
            self.idle.remove(lane)
            return lane

    def _put_back(self, lane: Lane) -> None:
        if self.stack.device.type == "cuda":  # The next request may run on another stream.
            torch.cuda.current_stream(self.stack.device).synchronize()
        with self._lock:
            self.idle.append(lane)
