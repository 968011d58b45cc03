"""When to check the drafts, and which tokens to probe meanwhile. No choice here can change a token."""

from typing import NamedTuple

from crg_kernels.config import CRGConfig
from crg_kernels.decoding.sequence import Draft, Sequence
from crg_kernels.runtime.interface import Probe

_DEPTH, _CANDIDATES = 8, 3
_PENDING_ROWS = 32  # All sequences' windows share them.
_WAITING_SHARE = 0.25  # A backward pass runs once this share of the sequences waits for one.
_FREE_ROWS = {"cpu": 8, "cuda": 64}  # Up to here, a sweep's time is that of reading the weights.


class Lookahead(NamedTuple):
    """As it is made with no arguments, it goes token by token."""

    depth: int = 1  # The most drafts of one sequence.
    free_rows: int = 0  # With none, a gated forward carries no probes.
    margin: float = 0.0
    reach: float = 0.0

    @classmethod
    def plan(cls, config: CRGConfig, seats: int, device_type: str) -> "Lookahead":
        method = config.method
        if config.lookahead != "auto":
            depth = config.lookahead
        elif method.needs_gated_forward:
            depth = max(min(_DEPTH, _PENDING_ROWS // seats), 2)
        else:  # With nothing gated every draft holds, so a window can be long.
            depth = max(_PENDING_ROWS // seats, 1)
        if not depth:
            return cls()
        return cls(depth, _FREE_ROWS.get(device_type, _FREE_ROWS["cpu"]), method.margin, method.reach)

    def most_probes(self, seats: int) -> int:
        return max(seats, min(seats * _CANDIDATES, self.free_rows))

    def can_probe(self, sequence: Sequence) -> bool:
        """Whether it is worth drafting the sequence's next position before any check."""
        if not sequence.drafts:
            return True
        last = sequence.drafts[-1]
        return (
            len(sequence.drafts) < self.depth
            and last.step > 0  # The first token is not kept waiting.
            and self._is_confident(last)
            and not _ends(last, last.proposal)
        )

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
        if self.free_rows // running > _CANDIDATES and last.acts:
            near = [token for token, gap in last.runners_up.items() if gap < self.reach]
            tokens = [last.proposal, *near][:_CANDIDATES]
        else:  # Each row costs time, so it goes only to a token that is nearly sure.
            tokens = [last.proposal] if self._is_confident(last) else []
        return [probe._replace(token=token) for token in tokens if not _ends(last, token)]

    def _is_confident(self, draft: Draft) -> bool:
        return not draft.acts or all(gap > self.margin for gap in draft.runners_up.values())


def _ends(draft: Draft, token: int) -> bool:
    call = draft.sequence.call
    return draft.step + 1 >= call.limit or token in call.eos
