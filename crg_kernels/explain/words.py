"""From tokens' scores to words, and which of those are doubtful."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from torch import Tensor

from crg_kernels.errors import InputError
from crg_kernels.explain.calibration import UNCALIBRATED, Calibration, embedded, risk
from crg_kernels.models.vocabulary import is_new_content_word

MARK = "(?)"
_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?")
_SENTENCE = re.compile(r".+?(?:(?<![0-9])[.!?]+[\"'”’)]*\s+|[。！？]\s*|\n\s*|\Z)", re.DOTALL)


class Word(NamedTuple):
    text: str
    start: int  # Its place in the answer's text.
    tokens: tuple[int, int]  # Its first token, and the one after its last.
    new: bool  # Whether it is a content word that neither the prompt nor the answer has used before.
    grounding: float = float("nan")  # That of its first token, where the model chose it.
    # For a new word of a calibrated model: how much it is like an object's name, and the chance of invention.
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
    calibrated: bool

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
        return self._asdict() | {"words": [word._asdict() for word in self.words]}

    def _doubtful(self) -> list[Word]:
        if not self.calibrated:
            raise InputError(UNCALIBRATED)
        return [word for word in self.words if word.doubtful]


def without_sentences(text: str, places: Sequence[int]) -> str:
    kept = (x[0] for x in _SENTENCE.finditer(text) if not any(x.start() <= at < x.end() for at in places))
    return "".join(kept).strip()


def pieces_of(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    prefixes = [tokens[:end] for end in range(1, len(tokens) + 1)]
    texts = tokenizer.batch_decode(prefixes, skip_special_tokens=True)
    whole = texts[-1].strip()
    shared = (len(commonprefix([text.lstrip(), whole])) for text in texts)  # noqa: RUF071 (not paths)
    return [whole[start:end] for start, end in pairwise([0, *accumulate(shared, max)])]


def find_words(prompt: str, pieces: Sequence[str]) -> Iterator[Word]:
    """An answer's words, without scores."""
    ends = list(accumulate(map(len, pieces)))
    used = {form for word in _WORD.findall(prompt) for form in _forms(word)}
    for match in _WORD.finditer("".join(pieces)):
        first, last = bisect_right(ends, match.start()), bisect_right(ends, match.end() - 1)
        forms = _forms(match[0])
        new = is_new_content_word(forms[0], used) and not re.search("n['’]t$", match[0])
        used.update(forms)
        yield Word(match[0], match.start(), (first, last + 1), new)


def read_words(
    model: Any,
    tokenizer: Any,
    prompt: Tensor,
    tokens: Sequence[int],
    shares: Tensor,
    calibration: Calibration | None,
) -> Reading:
    """One answer, from the prompt's ids, its own tokens and their `shares` [token, layer, head]."""
    pieces, grounding = pieces_of(tokenizer, tokens), shares.sum((1, 2)).tolist()
    chances = calibration.chances(embedded(model, tokens), shares).tolist() if calibration else []
    words = []
    for word in find_words(tokenizer.decode(prompt, skip_special_tokens=True), pieces):
        word = word._replace(grounding=grounding[word.tokens[0]])
        if word.new and calibration:
            thing, doubt = chances[word.tokens[0]]
            doubtful = risk(thing, doubt) >= calibration.threshold
            word = word._replace(thing=thing, doubt=doubt, doubtful=doubtful)
        words.append(word)
    return Reading(pieces, grounding, words, calibration is not None)


def _forms(word: str) -> tuple[str, ...]:
    """The word, and what may be its singular or plural."""
    word = re.split("['’]", word.lower())[0]
    return word, f"{word}s", f"{word}es", word.removesuffix("s"), word.removesuffix("es")
