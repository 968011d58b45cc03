"""When to check the drafts, and which candidates to carry. No choice here can change a token."""

import math
from typing import NamedTuple

from crg_kernels.config import CRGConfig
from crg_kernels.gating import PLAUSIBLE

MARGIN = 0.5
_DEPTH, _CARRY = 8, 3
_OBSERVED_ROWS = 32  # With nothing gated every draft holds, so a window can be long.
_FREE_ROWS = {"cpu": 8, "cuda": 64}  # Up to here, a sweep's time is that of reading the weights.


class Lookahead(NamedTuple):
    depth: int = 1  # The most positions probed before a check.
    carry: int = 0  # The most candidates whose probe rides along with a gated forward.
    margin: float = (
        MARGIN  # Gating seldom overturns a proposal that leads by more, so probing goes on from it.
    )
    reach: float = 0.8  # A rival that trails by more is not worth a row.

    @classmethod
    def plan(cls, config: CRGConfig, batch: int, device_type: str, routes: bool = False) -> "Lookahead":
        """The fused decoder's limits, from the settings and the batch size alone."""
        slots = _FREE_ROWS[device_type] // batch
        carry = _CARRY if slots > _CARRY else 0
        if config.lookahead != "auto":
            depth = config.lookahead
        elif routes and not config.intervenes:
            depth = max(_OBSERVED_ROWS // batch, 1)
        else:  # Rows advance in lockstep, so in a larger batch some row nearly always ends the window.
            depth = min(_DEPTH, slots) if batch <= 2 else 1
        if not depth:
            return cls()
        return cls(depth, carry, *[-math.log(PLAUSIBLE)] * 2) if config.contrast else cls(depth, carry)

    def candidates(self, gaps: list[list[float]]) -> int:
        """How many to carry, given how far each row's runners-up trail its proposal."""
        return min(self.carry, 1 + max(sum(gap < self.reach for gap in row) for row in gaps))
