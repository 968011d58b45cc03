"""Keeps each seat's recurrent state behind every position that a row may still name.

A state cannot go back. So it moves only up to a seat's first probe or pending row, and a row takes a copy
of it through the positions in between. A sequence that is cut back further starts again from its prompt.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from crg_kernels.errors import UnsupportedError
from crg_kernels.runtime.fused.recurrent_cache import Snapshot
from crg_kernels.runtime.fused.workspace import Workspace
from crg_kernels.runtime.interface import Probe

_STRIDE = 4  # The states move once one of them can go this far, as moving writes all of it to memory.
_MARGIN = 16  # How far they stay behind once a sequence has had to start again.
_REPLAYED_ROWS = 8

Replay = Callable[[Sequence[Probe]], object]  # It sweeps a chain of seen probes.


@dataclass
class _Timeline:
    snapshot: Snapshot  # From just before `first`.
    first: int  # The position of the prompt's last token.
    start: int  # The position that the state has reached.
    tokens: list[int | None] = field(default_factory=list)  # Those that are cached, from `first` on.

    def require(self, position: int) -> None:
        if not self.first <= position <= self.first + len(self.tokens):
            raise UnsupportedError(
                f"A recurrent layer cannot run at position {position}. It can go on from "
                f"positions {self.first} to {self.first + len(self.tokens)}."
            )


class Timelines:
    def __init__(self, workspace: Workspace) -> None:
        self._space, self._cache = workspace, workspace.recurrent_cache
        self._by_seat: dict[int, _Timeline] = {}
        self._margin = 0

    def begin(self, seat: int, position: int, snapshot: Snapshot) -> None:
        self._space.reserve_ring(1)
        self._cache.restore(seat, position, snapshot)
        self._by_seat[seat] = _Timeline(snapshot, first=position, start=position)

    def copy_seat(self, source: int, target: int) -> None:
        self._cache.copy_seat(source, target)
        self._by_seat[target] = replace(self._by_seat[source], tokens=list(self._by_seat[source].tokens))

    def saved(self, seat: int) -> Callable[[], None]:
        """What puts the seat back as it is now."""
        timeline, margin = self._by_seat[seat], self._margin
        timeline = replace(timeline, tokens=list(timeline.tokens))
        contents = [x.clone() for x in self._cache.seat(seat)]

        def restore() -> None:
            self._cache.fill_seat(seat, contents)
            self._by_seat[seat], self._margin = replace(timeline, tokens=list(timeline.tokens)), margin

        return restore

    def record(self, probes: Sequence[Probe]) -> None:
        """These are in the ring now. Whatever followed another token at one of their positions is void."""
        for probe in sorted(probes, key=attrgetter("position")):
            timeline = self._by_seat[probe.seat]
            timeline.require(probe.position)
            index = probe.position - timeline.first
            if timeline.tokens[index : index + 1] != [probe.token]:
                timeline.tokens[index:] = [probe.token]

    def prepare(self, probes: Sequence[Probe], pending: Sequence[Probe], replay: Replay) -> None:
        """Make ready for a sweep of these probes."""
        by_position = sorted(probes, key=attrgetter("position"))
        needed = {probe.seat: probe.position for probe in reversed(by_position)}
        for seat, position in needed.items():
            self._go_back(seat, position, replay)
        self.record([probe for probe in probes if probe.is_seen])
        for probe in probes:
            self._by_seat[probe.seat].require(probe.position)
        for row in pending:  # One that lies behind its state belongs to a sequence that has left the seat.
            if row.seat in needed and row.position >= self._by_seat[row.seat].start:
                needed[row.seat] = min(needed[row.seat], row.position)
        targets = {seat: position - self._margin for seat, position in needed.items()}
        if any(target >= self._by_seat[seat].start + _STRIDE for seat, target in targets.items()):
            self._advance(targets)
        self._space.reserve_ring(max(x.position + 1 - self._by_seat[x.seat].start for x in probes))

    def move_all_to(self, position: int, replay: Replay) -> None:
        for seat in list(self._by_seat):
            self._go_back(seat, position, replay)
        self._advance(dict.fromkeys(self._by_seat, position))

    def _go_back(self, seat: int, position: int, replay: Replay) -> None:
        timeline = self._by_seat[seat]
        timeline.require(position)
        if position >= timeline.start:
            return
        self.begin(seat, timeline.first, timeline.snapshot)
        self._margin = _MARGIN
        chain = [
            Probe(seat, earlier, timeline.tokens[earlier - timeline.first], is_seen=True)
            for earlier in range(timeline.first, position)
        ]
        rows = min(_REPLAYED_ROWS, self._space.sizes.rows)
        for index in range(0, len(chain), rows):
            replay(chain[index : index + rows])

    def _advance(self, targets: dict[int, int]) -> None:
        for seat, target in targets.items():
            self._by_seat[seat].start = max(self._by_seat[seat].start, target)
        self._space.advance_states({seat: self._by_seat[seat].start for seat in targets})
