"""From tokens' scores to words, and which of those are doubtful."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from torch import Tensor

from crg_kernels.errors import InputError
from crg_kernels.explain.calibration import Calibration, embedded, risk
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.inquiry import Margins, belief
from crg_kernels.text.things import Thing, first_claims
from crg_kernels.text.words import SENTENCE, WORD, forms, is_new_content_word, pieces_of

MARK = "(?)"
Basis = Literal["questions", "calibration"] | None  # What the doubts rest on.
# A thing is doubtful if the belief in it and its weighted grounding add up to less than the bar.
_GROUNDING_WEIGHT, _BAR = 10.0, -2.0
_DOUBT_SCALE = 3.0  # The nats over which the odds of doubt change by e.


class Word(NamedTuple):
    text: str
    start: int  # Its place in the answer's text.
    tokens: tuple[int, int]  # Its first token, and the one after its last.
    new: bool  # Whether it is a content word that neither the prompt nor the answer has used before.
    grounding: float = float("nan")  # That of its first token, where the model chose it.
    # Where it was scored: how much it is like an object's name, and how likely that is invented, from 0 to 1.
    thing: float | None = None
    doubt: float | None = None
    doubtful: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Reading(NamedTuple):
    """An answer, with its scores."""

    pieces: list[str]  # Each token's part of the text. A character of several tokens belongs to the last.
    grounding: list[float]  # For each token.
    words: list[Word]
    basis: Basis

    @property
    def calibrated(self) -> bool:
        """Whether the words were scored for doubt."""
        return self.basis is not None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def marked(self) -> str:
        """The text with (?) after each doubtful word."""
        ends = [0, *(word.end for word in self._doubtful()), None]
        return MARK.join(self.text[start:end] for start, end in pairwise(ends))

    def without_doubts(self) -> str:
        """The sentences that hold no doubtful word."""
        return without_sentences(self.text, [word.start for word in self._doubtful()])

    def scores(self) -> dict[str, Any]:
        """For JSON."""
        words = [word._asdict() for word in self.words]
        return self._asdict() | {"words": words, "calibrated": self.calibrated}

    def _doubtful(self) -> list[Word]:
        if not self.calibrated:
            raise InputError(
                "The model was not asked about this answer, so no word can be marked. "
                "Enable it with its processor, and call generate with output_doubts=True."
            )
        return [word for word in self.words if word.doubtful]


def without_sentences(text: str, places: Sequence[int]) -> str:
    kept = (x[0] for x in SENTENCE.finditer(text) if not any(x.start() <= at < x.end() for at in places))
    return "".join(kept).strip()


def find_words(prompt: str, pieces: Sequence[str]) -> Iterator[Word]:
    """An answer's words, without scores."""
    ends = list(accumulate(map(len, pieces)))
    used = {form for word in WORD.findall(prompt) for form in forms(word)}
    for match in WORD.finditer("".join(pieces)):
        first, last = bisect_right(ends, match.start()), bisect_right(ends, match.end() - 1)
        spellings = forms(match[0])
        new = is_new_content_word(spellings[0], used) and not re.search("n['’]t$", match[0])
        used.update(spellings)
        yield Word(match[0], match.start(), (first, last + 1), new)


def read_words(
    model: Any,
    tokenizer: Any,
    prompt: Tensor,
    tokens: Sequence[int],
    shares: Tensor,
    log_probabilities: Tensor,
    calibration: Calibration | None,
    margins: Margins | None = None,
) -> Reading:
    """One answer, from the prompt's ids, its own tokens and their `shares` [token, layer, head]."""
    pieces, grounding = pieces_of(tokenizer, tokens), shares.sum((1, 2)).tolist()
    asked = tokenizer.decode(prompt, skip_special_tokens=True)
    words = [word._replace(grounding=grounding[word.tokens[0]]) for word in find_words(asked, pieces)]
    if calibration:
        calibration.check_tiling(int(Anatomy(model).is_visual(prompt).sum()))
        chances = calibration.chances(embedded(model, tokens), shares).tolist()
        words = [_calibrated(x, chances[x.tokens[0]], calibration.threshold) if x.new else x for x in words]
        return Reading(pieces, grounding, words, "calibration")
    if margins is None:
        return Reading(pieces, grounding, words, None)
    things = first_claims(asked, "".join(pieces))
    return Reading(
        pieces, grounding, _questioned(words, things, margins, log_probabilities.tolist()), "questions"
    )


def _calibrated(word: Word, chances: list[float], threshold: float) -> Word:
    thing, doubt = chances
    return word._replace(thing=thing, doubt=doubt, doubtful=risk(thing, doubt) >= threshold)


def _questioned(
    words: list[Word], things: Iterable[Thing], margins: Margins, log_probabilities: list[float]
) -> list[Word]:
    """A thing's doubt goes on its last word."""
    by_end, by_start = {word.end: word for word in words}, {word.start: word for word in words}
    for thing in things:
        if (margin := margins.get(thing.text)) is not None:
            first = by_start[thing.start]
            support = belief(margin, log_probabilities[first.tokens[0]]) + _GROUNDING_WEIGHT * first.grounding
            shortfall = _BAR - support
            doubt = (1 + math.tanh(shortfall / _DOUBT_SCALE / 2)) / 2  # The logistic function.
            by_end[thing.end] = by_end[thing.end]._replace(thing=1.0, doubt=doubt, doubtful=shortfall > 0)
    return list(by_end.values())
