"""Counts of which token has followed which, from which the loop guesses how an answer goes on."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import index
from typing import Any

CONTEXT = 4  # The most tokens before a guess that bear on it.
_MOST_CONTEXTS = 200_000  # Beyond it, the older half is forgotten.
_CANDIDATES = 3
# The weight, in sightings, that a shorter context keeps beside a longer one for each distinct follower.
_SMOOTHING = 3.0


@dataclass(slots=True)
class _Followers:
    counts: dict[int, int] = field(default_factory=dict)
    total: int = 0
    commonest: tuple[int, ...] = ()

    def add(self, token: int) -> None:
        self.counts[token] = self.counts.get(token, 0) + 1
        self.total += 1
        if token not in self.commonest:
            ranked = sorted((token, *self.commonest), key=self.counts.__getitem__, reverse=True)
            self.commonest = tuple(ranked[:_CANDIDATES])


class NgramCounts:
    """Pass one as `generate(..., ngram_counts=counts)`, and earlier answers speed up later ones.

    They never change a token. But a call's speed tells something of the answers that went into the
    counts, so share them only among callers who may know each other's text.
    """

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], _Followers] = {}
        self._lock = threading.Lock()

    def add(self, tokens: Iterable[int], after: Sequence[int] = ()) -> None:
        """Count these token ids as one run of text, which follows the tokens `after`."""
        context = tuple(after[-CONTEXT:])
        with self._lock:
            for token in map(index, tokens):
                for start in range(len(context)):
                    if context[start:] not in self._followers:
                        self._followers[context[start:]] = _Followers()
                    self._followers[context[start:]].add(token)
                context = (*context, token)[-CONTEXT:]
                if len(self._followers) > _MOST_CONTEXTS:
                    self._followers = dict(islice(self._followers.items(), _MOST_CONTEXTS // 2, None))

    def __getstate__(self) -> dict[str, Any]:
        return {"_followers": self._followers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def chances(sources: Iterable[NgramCounts], context: tuple[int, ...]) -> dict[int, float]:
    """The likeliest next tokens by all the counts together, in order, with Witten-Bell probabilities."""
    tables = [source._followers for source in sources]
    by_length = []
    for length in range(1, min(len(context), CONTEXT) + 1):
        if found := [followers for table in tables if (followers := table.get(context[-length:]))]:
            by_length.append(found)
    estimates = {token: 0.0 for found in by_length for followers in found for token in followers.commonest}
    for found in by_length:
        total = sum(followers.total for followers in found)
        prior = _SMOOTHING * sum(len(followers.counts) for followers in found)
        for token, shorter in estimates.items():
            count = sum(followers.counts.get(token, 0) for followers in found)
            estimates[token] = (count + prior * shorter) / (total + prior)
    return dict(sorted(estimates.items(), key=lambda pair: -pair[1])[:_CANDIDATES])
