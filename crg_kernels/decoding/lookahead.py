"""When to check the drafts, and which tokens to probe meanwhile. No choice here can change a token."""

from typing import NamedTuple

import torch

from crg_kernels.config import CRGConfig
from crg_kernels.decoding.sequence import Draft, Sequence
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.runtime.interface import Probe

_DEPTH = 8
_MOST_PROBES = 16  # Of one sequence in one sweep.
_PENDING_ROWS = 32  # All sequences' windows share them.
_WAITING_SHARE = 0.25  # A backward pass runs once this share of the sequences waits for one.
_DOUBTFUL_HOLDS = 0.6  # How often a draft with a close runner-up survives its check.


class RowCosts(NamedTuple):
    """What a sweep's rows cost, for some weights on some hardware."""

    free: int  # Up to here, most of a sweep's time is that of reading the weights.
    least_chance: float  # Of being needed, for a guess to be worth one of them.
    candidates: int  # The most tokens of one position that a check probes.

    @classmethod
    def of(cls, anatomy: Anatomy) -> "RowCosts":
        if anatomy.has_experts:  # Each row reads experts of its own.
            return cls(free=4, least_chance=0.7, candidates=1)
        if anatomy.model.device.type != "cpu":
            return cls(free=64, least_chance=0.02, candidates=3)
        if getattr(anatomy.model, "is_quantized", False):  # There is less to read, and more to compute.
            return cls(free=4, least_chance=0.35, candidates=2)
        if torch.backends.cpu.get_cpu_capability() == "AVX512":
            return cls(free=8, least_chance=0.1, candidates=3)
        return cls(free=5, least_chance=0.2, candidates=2)


class Lookahead(NamedTuple):
    """As it is made with no arguments, it goes token by token."""

    depth: int = 1  # The most drafts of one sequence.
    free_rows: int = 0  # With none, a gated forward carries no probes.
    least_chance: float = 1.0
    candidates: int = 1
    margin: float = 0.0
    reach: float = 0.0

    @classmethod
    def plan(cls, config: CRGConfig, seats: int, anatomy: Anatomy) -> "Lookahead":
        method = config.method
        if config.lookahead != "auto":
            depth = config.lookahead
        elif method.needs_gated_forward:
            depth = max(min(_DEPTH, _PENDING_ROWS // seats), 2)
        else:  # With nothing gated every draft holds, so a window can be long.
            depth = max(_PENDING_ROWS // seats, 1)
        if not depth:
            return cls()
        return cls(depth, *RowCosts.of(anatomy), method.margin, method.reach)

    def most_probes(self, seats: int) -> int:
        return max(seats, min(seats * _MOST_PROBES, self.free_rows))

    def can_draft(self, sequence: Sequence) -> bool:
        """Whether the sequence has a next position, and room for its draft."""
        if not sequence.drafts:
            return True
        last = sequence.drafts[-1]
        return len(sequence.drafts) < self.depth and not _ends(last, last.proposal)

    def can_probe(self, sequence: Sequence) -> bool:
        """Whether it is worth a sweep to draft that position before any check."""
        # The first token is not kept waiting.
        return self.can_draft(sequence) and all(x.step > 0 and self._is_confident(x) for x in sequence.drafts)

    def chance_to_hold(self, sequence: Sequence) -> float:
        """That all of its drafts survive their check."""
        return _DOUBTFUL_HOLDS ** sum(not self._is_confident(draft) for draft in sequence.drafts)

    def should_check(self, waiting: int, running: int, takes_backward: bool) -> bool:
        """Probes ride along with a gated forward, but a backward pass is a sweep of its own."""
        if not self.free_rows or not takes_backward:
            return waiting > 0
        return waiting >= _WAITING_SHARE * running

    def carried(self, sequence: Sequence, running: int) -> list[Probe]:
        """The probes of the sequence's next position that ride along with a gated forward."""
        if not self.free_rows:
            return []
        probe = sequence.next_probe()
        if not sequence.drafts:
            return [probe]
        last = sequence.drafts[-1]
        if self.free_rows // running > self.candidates and last.acts:
            near = [token for token, gap in last.runners_up.items() if gap < self.reach]
            tokens = [last.proposal, *near][: self.candidates]
        else:  # Each row costs time, so it goes only to a token that is nearly sure.
            tokens = [last.proposal] if self._is_confident(last) else []
        return [probe._replace(token=x, is_seen=x == last.proposal) for x in tokens if not _ends(last, x)]

    def _is_confident(self, draft: Draft) -> bool:
        return not draft.acts or all(gap > self.margin for gap in draft.runners_up.values())


def _ends(draft: Draft, token: int) -> bool:
    call = draft.sequence.call
    return draft.step + 1 >= call.limit or token in call.eos
