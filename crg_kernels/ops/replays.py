"""Functions of many small torch operations, which on CUDA run as one graph each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from crg_kernels.ops.graphs import CudaGraph, GraphMemory

T = TypeVar("T")
Rows = Tensor | list[Tensor] | None  # [row, ...] on the device or on the host, or its rows one by one.

_MOST_GRAPHS = 64  # The one that has been idle longest goes first.


class _Replay:
    """One function's graph, with the inputs that it reads and the result that it writes."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor | None],
        device: torch.device,
        memory: GraphMemory,
    ) -> None:
        def run() -> None:
            self._result = function(*inputs)

        self._inputs, self._graph = inputs, CudaGraph(run, device, memory)

    def __call__(self, arguments: Sequence[Rows], count: int) -> Any:
        for target, rows in zip(self._inputs, arguments, strict=True):
            if target is None or rows is None:
                continue
            if isinstance(rows, list):
                torch.stack(rows, out=target[:count])
            else:
                target[:count].copy_(rows, non_blocking=True)
        self._graph()
        # The next graph of the same memory may overwrite the result.
        return tree_map_only(Tensor, lambda x: x[:count].clone(), self._result)


class Replays:
    """The graphs of one request at a time."""

    def __init__(self, device: torch.device, memory: GraphMemory) -> None:
        self._device, self._memory = device, memory
        self._replays: dict[object, _Replay] = {}  # In the order of their latest use.

    def run(self, key: object, function: Callable[..., T], arguments: Sequence[Any]) -> T:
        count = len(arguments[0])
        padded = 1 << (count - 1).bit_length()
        layouts = [None if rows is None else ((padded, *rows[0].shape), rows[0].dtype) for rows in arguments]
        key = (key, *layouts)
        replay = self._replays.pop(key, None)
        if replay is None:
            if len(self._replays) == _MOST_GRAPHS:
                del self._replays[next(iter(self._replays))]
            with torch.inference_mode(False), torch.no_grad():
                inputs = [x and torch.zeros(x[0], dtype=x[1], device=self._device) for x in layouts]
                replay = _Replay(function, inputs, self._device, self._memory)
        self._replays[key] = replay
        return replay(arguments, count)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self if self._device.type == "cuda" else None)
        try:
            yield
        finally:
            _in_use.reset(token)

    def takes(self, rows: Any) -> bool:
        return rows[0].device == self._device and not rows[0].requires_grad

    def clear(self) -> None:
        self._replays.clear()


_in_use: ContextVar[Replays | None] = ContextVar("replays", default=None)


def replayed(key: object, function: Callable[..., T], first: Tensor | list[Tensor], *others: Rows) -> T:
    """`function` of the arguments, as tensors [row, ...] on the device of the first.

    It must treat each row by itself, and never wait for the device. `key` stands for all else that its
    result depends on. With None for a key, or outside the fused decoder's CUDA requests, it is simply called.
    """
    replays = _in_use.get()
    if replays and key is not None and replays.takes(first):
        return replays.run(key, function, [first, *others])
    first = torch.stack(first) if isinstance(first, list) else first
    stacked = (torch.stack(rows) if isinstance(rows, list) else rows for rows in others)
    return function(first, *(rows if rows is None else rows.to(first.device) for rows in stacked))
