"""What the recurrent layers know of all seats: a state at some position, and a ring of the inputs since."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crg_kernels.models.caches import is_recurrent
from crg_kernels.ops import Kernels
from crg_kernels.ops.indices import row_index
from crg_kernels.ops.precision import wide_dtype
from crg_kernels.ops.recurrent import DeltaNet
from crg_kernels.runtime.fused.graph import Graph
from crg_kernels.runtime.fused.operations import Value
from crg_kernels.runtime.fused.recurrent_operations import Convolve, DeltaRule
from crg_kernels.runtime.fused.tape import Tape
from crg_kernels.runtime.interface import Probe

_FIRST_RING = 16  # It doubles whenever a sweep needs more positions.


class Snapshot(NamedTuple):
    """One sequence's recurrent layers as transformers keeps them, by layer. A layer not yet run is absent."""

    inputs: dict[int, Tensor]  # [channel, tap]: a convolution's latest.
    states: dict[int, Tensor]  # [head, Dk, Dv]

    @classmethod
    def of(cls, cache: Any, row: int) -> "Snapshot":
        snapshot = cls({}, {})
        for index, layer in enumerate(cache.layers):
            if is_recurrent(layer) and layer.conv_states[0] is not None:
                snapshot.inputs[index] = layer.conv_states[0][row]
            if is_recurrent(layer) and layer.recurrent_states[0] is not None:
                snapshot.states[index] = layer.recurrent_states[0][row]
        return snapshot


def ring_entries(graph: Graph) -> list[Value]:
    """A row's part of the ring, as it must lie side by side on the tape."""
    return [value for op in graph.recurrent_ops for value in op.inputs]


class RecurrentCache:
    def __init__(self, graph: Graph, live: Tape, seats: int) -> None:
        entries = ring_entries(graph)
        self._new = live.joined(entries)
        self._offsets = {value: live.starts[value] - live.starts[entries[0]] for value in entries}
        self._convolutions = [op for op in graph.recurrent_ops if isinstance(op, Convolve)]
        self._taps = max(op.weight.shape[1] for op in self._convolutions)
        self._ring = self._new.new_zeros((seats, _FIRST_RING, self._new.shape[1]))
        self.states = {
            op: self._new.new_zeros((seats, *op.state_shape), dtype=wide_dtype(self._new.dtype))
            for op in graph.recurrent_ops
            if isinstance(op, DeltaRule)
        }
        # By seat, the position that its states have reached, and the one that `advance` takes them to.
        self.starts = self._new.new_zeros(seats, dtype=torch.int32)
        self.ends = torch.zeros_like(self.starts)
        # By row, its seat and position, and its place in the ring if it is seen, or else a negative one.
        self.places = self.starts.new_zeros((len(self._new), 2))
        self.seen_slots = self.starts.new_full((len(self._new),), -1)

    @property
    def ring_size(self) -> int:
        return self._ring.shape[1]

    def past(self, value: Value) -> Tensor:
        """[seat, ring, width]"""
        return self._ring.narrow(2, self._offsets[value], value.width)

    def delta_net(self, op: DeltaRule) -> DeltaNet:
        qkv, a, b = map(self.past, op.inputs)
        return DeltaNet(self.states[op], self.starts, qkv, a, b, op.a_log, op.dt_bias)

    def place(self, seats: Tensor, positions: Tensor, seen_positions: Tensor) -> None:
        torch.stack([seats, positions], 1, out=self.places[: len(seats)])
        torch.fmod(seen_positions, self.ring_size, out=self.seen_slots[: len(seats)])

    def advance(self, kernels: Kernels) -> None:
        for op in self.states:
            kernels.delta_rule_advance(self.delta_net(op), self.ends)
        kernels.copy_positions(self.ends, self.starts)

    def has_room_for(self, positions: int) -> bool:
        """From a seat's start on."""
        return self.ring_size >= self._taps + positions

    def double_ring(self) -> None:
        """Position p is then at p % size as before, whichever half that is."""
        with torch.inference_mode(False):
            self._ring = self._ring.repeat(1, 2, 1)

    def write(self, rows: Sequence[int], probes: Sequence[Probe]) -> None:
        """Store the inputs of these rows of the live tape, which were those probes."""
        seats, slots = [probe.seat for probe in probes], [x.position % self.ring_size for x in probes]
        if len(rows) == 1:  # Plain indexing is several times as quick.
            self._ring[seats[0], slots[0]] = self._new[rows[0]]
        else:
            self._ring[seats, slots] = self._new[row_index(rows, self._new.device)]

    def restore(self, seat: int, position: int, snapshot: Snapshot) -> None:
        """Start a seat at this position, from a snapshot taken just before it."""
        self.starts[seat] = self.ends[seat] = position
        for op in self._convolutions:
            inputs = snapshot.inputs.get(op.layer, torch.zeros_like(op.weight))
            self.past(op.inputs[0])[seat, self._slots_before(position, op)] = inputs.T.to(self._ring)
        for delta_rule, states in self.states.items():
            states[seat] = snapshot.states.get(delta_rule.layer, 0.0)

    def copy_seat(self, source: int, target: int) -> None:
        self.fill_seat(target, self.seat(source))

    def seat(self, seat: int) -> list[Tensor]:
        """Views of all that it holds."""
        return [by_seat[seat] for by_seat in (self._ring, self.starts, self.ends, *self.states.values())]

    def fill_seat(self, seat: int, contents: list[Tensor]) -> None:
        """They may date from when the ring was smaller."""
        ring, *others = contents
        ring = ring.repeat(self.ring_size // len(ring), 1)
        for target, source in zip(self.seat(seat), (ring, *others), strict=True):
            target.copy_(source)

    def export(self, cache: Any, past: int, length: int) -> None:
        """Bring transformers' cache from `past` positions to `length`, which all states must have reached."""
        for op in self._convolutions:
            taps = op.weight.shape[1]
            latest = self.past(op.inputs[0])[:, self._slots_before(length, op)].mT.to(op.weight.dtype)
            # The cache counts the positions that it is given, and keeps only the last.
            cache.update_conv_state(F.pad(latest, (length - past - taps, 0)), op.layer, conv_kernel_size=taps)
        for delta_rule, states in self.states.items():
            cache.update_recurrent_state(states.float(), delta_rule.layer)

    def _slots_before(self, position: int, op: Convolve) -> list[int]:
        return [earlier % self.ring_size for earlier in range(position - op.weight.shape[1], position)]
