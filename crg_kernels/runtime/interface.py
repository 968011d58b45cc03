"""What the decoding loop asks of a decoder."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from crg_kernels.ops import Attention, Backend


class Needs(NamedTuple):
    """What one request will ask for."""

    layers: tuple[int, ...]  # Where effects are measured and gates act.
    backend: Backend
    measures: bool = True  # False for plain decoding, which never asks for effects.
    steps: int = 1  # The most tokens that it will generate.
    keeps_cache: bool = False
    depth: int = 1  # The most positions pending at once.
    carry: int = 0  # The most candidates carried by a gated forward.
    # Stands in for route attention, given the layer's index. Only the general decoder can run it.
    attend: Callable[[int, Attention], Tensor] | None = None


class Decoder(Protocol):
    """A probed position is *pending* until `accept`. Logits are at least fp32, and the caller's to keep."""

    def probe(self, token: Tensor | None) -> Tensor:
        """Ungated logits [B, V] after `token` [B], or after the prompt if it is None."""

    def effects(self, direction: Tensor) -> Tensor:
        """(Δvis, Δtxt) [pending, B, layer, head, 2] for the logits' gradient [pending, B, V]."""

    def regate(self, gates: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [pending, B, V] under `gates`, which are shaped like the effects.

        The same sweep probes the next position for `candidates` [C, B], and gives their logits too.
        """

    def attention(self) -> Iterator[tuple[Attention, Tensor]]:
        """Right after `effects`: each layer's attention inputs and G [B, pending, H, D]."""

    def intervene(self, gates: Tensor, first: int) -> Tensor:
        """Logits [N, B, V] at the one pending position, for N <= depth sets of gates [N, B, layer, head, 2].

        Before index `first` of the layer dimension, all gates must be 1.
        """

    def accept(self, count: int, carried: list[int] | None = None) -> None:
        """Keep the first `count` pending positions. Each row's `carried` candidate becomes pending."""

    def finish(self) -> None:
        """Bring the request's cache up to date."""
