"""What a method that reviews an answer is shown, and what it may decide."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from crg_kernels.models.inquiry import Inquiry


class TokenScores(NamedTuple):
    log_probability: float  # With all gates at 1.
    evidence: float  # How far the method's gates lowered that.


class Unreviewed(NamedTuple):
    """The end of an answer, which nobody outside the loop has seen yet."""

    start: int  # The step of its first token.
    tokens: tuple[int, ...]
    is_finished: bool
    scores: Callable[[], Sequence[TokenScores | None]]  # None where the method did not act.
    inquiry: Inquiry


class Accept(NamedTuple):
    length: int  # In tokens, from the first on.


class TakeBack(NamedTuple):
    """The answer goes on from this step, at which it may not choose these tokens."""

    step: int
    banned: frozenset[int]
    banned_onward: frozenset[int]  # And it may not choose these at any later step either.
    reason: str
    end: int  # The step after the words that are objected to.


class Reviewer(Protocol):
    """One answer's. It sees each accepted token once, so unlike a method's other hooks it may keep notes."""

    def review(self, unreviewed: Unreviewed) -> Accept | TakeBack | None:
        """None if it needs more tokens, which it cannot have once the answer is finished."""
