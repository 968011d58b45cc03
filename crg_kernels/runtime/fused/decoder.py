"""One request on the fused step: fills the passes' inputs, and keeps the cache and the pending positions."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from crg_kernels.models import caches
from crg_kernels.models.prompt import Prompt
from crg_kernels.ops import Attention
from crg_kernels.runtime.fused.workspace import Workspace
from crg_kernels.runtime.interface import Needs

_HEADROOM = 256  # The cache grows by this much at least, so a generous max_new_tokens costs no memory.


class FusedDecoder:
    """A probed position's key and value enter the cache at once. Dropping a draft just shortens it."""

    def __init__(self, workspace: Workspace, prompt: Prompt, needs: Needs) -> None:
        self._space, self._prompt, self._needs = workspace, prompt, needs
        self._batch = workspace.batch
        self._layers = slice(needs.layers[0], needs.layers[-1] + 1)
        self._length = prompt.length - 1  # Accepted positions in the cache.
        self._pending = 0
        self._revisits = False
        self._reserve(keep=0)
        self._first_position = self._prefill()
        self._tabulate()

    def _reserve(self, keep: int) -> None:
        end = min(self._prompt.length + self._needs.steps, self._length + 1 + _HEADROOM)
        self._space.reserve(end + self._margin(), keep)
        self._space.kinds.copy_(self._prompt.kinds_up_to(self._space.capacity))

    def _margin(self) -> int:
        """How far past the accepted positions a sweep's rows can lie."""
        return self._space.padded(self._needs.depth) + 1

    def _prefill(self) -> Tensor:
        """Prefill on the model's own attention, straight into our cache. Returns the last position ids."""
        prompt, past = self._prompt, self._prompt.past
        for index, pair in enumerate(self._space.cache if past else ()):
            for ours, theirs in zip(pair, caches.stored(prompt.cache, index, past, past), strict=True):
                start = past - theirs.shape[2]
                ours[:, :, :start] = 0  # A sliding layer has dropped the start.
                ours[:, :, start:past] = theirs
        cache = Cache(layers=[_InPlaceLayer(pair, past) for pair in self._space.cache])
        inputs = prompt.step(None, cache) if 0 < past == self._length else prompt.prefill(cache, whole=True)
        positions = inputs.get("position_ids")
        if positions is None:
            positions = prompt.ids.new_full((1, 1), self._length)
        if self._space.stack.mrope:  # It takes (t, h, w), which may come after a row of text positions.
            positions = (positions[-3:] if positions.ndim == 3 else positions).expand(3, -1, -1)
        return positions[..., -1:]

    def _tabulate(self) -> None:
        """The RoPE angles and the span's end for every position that the cache has room for, by row."""
        space = self._space
        self._origin = self._length
        ends = torch.arange(
            self._origin, min(space.capacity, self._origin + 2 * _HEADROOM), device=space.stack.device
        )
        self._angles, self._ends = self._positioned(ends)
        self._horizon = self._origin + len(ends)

    def _positioned(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        space = self._space
        positions = self._first_position.to(ends.device) + (ends - (self._prompt.length - 1))
        angles = torch.stack(space.stack.rotary(space.angles, positions), 2)[..., : space.angles.shape[2]]
        angles = angles.transpose(0, 1).expand(-1, self._batch, -1, -1).flatten(0, 1)
        return angles, ends.int().repeat_interleave(self._batch)

    def _rows(self, start: int, count: int) -> slice:
        return slice(start * self._batch, (start + count) * self._batch)

    def _place(self, slot: int, count: int, position: int, *, repeat: bool) -> None:
        """Put `count` slots at consecutive positions, or all at the same one."""
        space, rows = self._space, self._rows(slot, count)
        source = self._rows(position - self._origin, 1 if repeat else count)
        angles, ends = self._angles[source], self._ends[source]
        space.angles[rows].view(-1, *angles.shape).copy_(angles)
        # A padding row must not see past what has been written.
        space.span[rows, 1].view(-1, len(ends)).copy_(ends.clamp(max=self._length + self._pending))

    def _start_probes(self, embeddings: Tensor, slots: int) -> None:
        self._space.live.hidden[0, : len(embeddings)] = embeddings
        self._space.gates[self._layers, self._rows(0, slots)].fill_(1)
        self._place(0, slots, self._length + self._pending, repeat=True)

    def _keep(self, rows: slice | list[int]) -> None:
        """Make these probed rows, one of each sequence, the next pending position."""
        space, slot = self._space, self._rows(self._pending, 1)
        space.cache[..., self._length + self._pending, :] = space.live.kv[:, rows].transpose(1, 2)
        if self._needs.measures:
            self._save(slot, rows)
        self._pending += 1

    def _save(self, slots: slice, rows: slice | list[int]) -> None:
        space = self._space
        space.saved.narrow[:, slots] = space.live.narrow[space.first :, rows]
        space.saved.wide[:, slots] = space.live.wide[space.first :, rows]

    def _logits(self, start: int, count: int) -> Tensor:
        logits = self._space.logits[self._rows(start, count)]
        return logits.to(self._space.angles.dtype, copy=True).view(count, self._batch, logits.shape[1])

    def probe(self, token: Tensor | None) -> Tensor:
        space, prompt = self._space, self._prompt
        if token is None and prompt.embeds is not None:
            embeddings = prompt.embeds[:, -1]
        else:
            embeddings = space.stack.embed(
                (prompt.ids[:, -1] if token is None else token).to(space.stack.device)
            )
        self._start_probes(embeddings, 1)
        space.run_forward(1, 0, self._needs.measures)
        self._keep(self._rows(0, 1))
        return self._logits(0, 1)[0].to(prompt.ids.device)

    def revisit(self, offsets: list[int]) -> Tensor:
        """Probe positions in the text that ends the prompt, counted from its last, as rows of one sweep.

        They are then pending, for `effects` alone.
        """
        space, count, slots = self._space, len(offsets), self._space.padded(len(offsets))
        ends = self._length + self._prompt.ids.new_tensor(offsets + [0] * (slots - count))
        ids, ends, rows = (
            self._prompt.ids[:, ends].T.flatten(),
            ends.to(space.stack.device),
            self._rows(0, slots),
        )
        self._pending, self._revisits = count, True
        self._start_probes(space.stack.embed(ids.to(ends.device)), slots)
        space.angles[rows], space.span[rows, 1] = self._positioned(ends)
        space.run_forward(slots, 0, splits=True)
        self._save(rows, rows)
        return self._logits(0, count).to(ids.device)

    def effects(self, direction: Tensor) -> Tensor:
        space, rows = self._space, self._rows(0, self._pending)
        slots = space.padded(self._pending)
        space.logits[rows] = direction.flatten(0, 1)
        space.logits[rows.stop : slots * self._batch].zero_()
        if not self._revisits:
            self._place(0, slots, self._length, repeat=False)
        space.run_backward(slots)
        effects = space.effects[self._layers, rows].transpose(0, 1)
        return effects.to(direction.device, copy=True).unflatten(0, (self._pending, -1))

    def regate(self, gates: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        space, pending = self._space, self._pending
        probes, slots = space.padded_carry(len(candidates)), space.padded(pending)
        if probes:
            self._start_probes(space.stack.embed(candidates.flatten().to(space.stack.device)), probes)
        rows = self._rows(probes, pending)
        space.live.hidden[space.first, rows] = space.saved.hidden[0, self._rows(0, pending)]
        space.gates[self._layers, rows] = gates.flatten(0, 1).transpose(0, 1)
        self._place(probes, slots, self._length, repeat=False)
        space.run_forward(probes, slots, splits=probes > 0)
        return self._logits(probes, pending).to(gates.device), self._logits(0, len(candidates)).to(
            gates.device
        )

    def attention(self) -> Iterator[tuple[Attention, Tensor]]:
        for index in self._needs.layers:
            yield self._space.saved_attention(index, self._pending)

    def intervene(self, gates: Tensor, first: int) -> Tensor:
        space, count, start = self._space, len(gates), self._needs.layers[first]
        rows, slots = self._rows(0, count), space.padded(count)
        hidden = space.saved.hidden[start - space.first, self._rows(0, 1)]
        space.live.hidden[start, rows] = hidden.repeat(count, 1)
        space.gates[self._layers, rows] = gates.flatten(0, 1).transpose(0, 1)
        self._place(0, slots, self._length, repeat=True)
        space.run_forward(0, slots, splits=False, start=start)
        return self._logits(0, count).to(gates.device)

    def accept(self, count: int, carried: list[int] | None = None) -> None:
        self._length, self._pending = self._length + count, 0
        if self._length + self._margin() > self._horizon:
            self._reserve(keep=self._length)
            self._tabulate()
        if carried is not None:
            rows = [slot * self._batch + row for row, slot in enumerate(carried)]
            self._keep(self._rows(carried[0], 1) if len(set(carried)) == 1 else rows)

    def finish(self) -> None:
        if self._needs.keeps_cache:
            for index, (keys, values) in enumerate(
                self._space.cache[..., self._prompt.past : self._length, :]
            ):
                self._prompt.cache.update(keys, values, index)


class _InPlaceLayer(DynamicLayer):
    """A cache layer that appends into our buffer [2, B, Hkv, capacity, D]."""

    def __init__(self, buffer: Tensor, length: int) -> None:
        super().__init__()
        self._buffer = buffer
        self.keys, self.values = buffer[..., :length, :]
        self.is_initialized = length > 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, end = self.keys.shape[2], self.keys.shape[2] + keys.shape[2]
        self._buffer[0, :, :, start:end], self._buffer[1, :, :, start:end] = keys, values
        self.keys, self.values = self._buffer[..., :end, :]
        self.is_initialized = True
        return (self.keys, self.values) if start else (keys, values)
