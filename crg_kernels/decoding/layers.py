"""Which layers one request measures, and what for."""

from typing import NamedTuple

from crg_kernels.config import CRGConfig
from crg_kernels.models.anatomy import Anatomy


class Layers(NamedTuple):
    measured: tuple[int, ...]  # Decoder layers. The slices index these.
    gated: slice
    scored: slice  # For the grounding score.
    heads: int

    @classmethod
    def plan(cls, anatomy: Anatomy, config: CRGConfig, scores: bool) -> "Layers":
        gated, scored = anatomy.gated_layers(config), anatomy.scored_layers if scores else ()
        both = gated + scored
        measured = tuple(index for index in anatomy.attention if min(both) <= index <= max(both))
        start = measured.index(gated[0])
        return cls(
            measured,
            slice(start, start + len(gated)),
            slice(len(measured) - len(scored), None),
            anatomy.heads,
        )
