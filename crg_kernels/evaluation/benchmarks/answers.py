"""An answer, and what every benchmark counts of it."""

import math
import re
from typing import Any, NamedTuple

_PHRASE = 4  # Repetition counts runs of this many words.
_HEDGE = re.compile(r"\bnot (sure|certain|clear|know|possible|able)\b|\bno (idea|way)\b|\byes (or|and) no\b")


class Answer(NamedTuple):
    text: str
    where: str = ""
    margin: float = math.nan  # log p(Yes) - log p(No)
    cut_off: float = math.nan  # 1 if the token limit ended it.
    stock: str | None = None  # The text of greedy decoding, in a comparison.


def stated_answer(text: str) -> bool | None:
    """The yes or no that the first sentence states, if any. Benchmarks' own rules guess where it has none."""
    words = re.findall(r"[^\W_]+", text.split(".")[0].lower())
    hedge = _HEDGE.search(" ".join(words))
    if not words or (hedge and hedge.start() == 0):
        return None
    if words[0] in ("yes", "no"):
        return words[0] == "yes"
    affirms = "yes" in words
    denies = "no" in words or "not" in words
    return None if hedge or affirms == denies else affirms


def question_tally(answer: Answer, truth: bool, says_yes: bool | None) -> dict[str, Any]:
    """`says_yes` is what the benchmark's own rule makes of the answer."""
    return {
        "yes": says_yes is True,
        "no": says_yes is False,
        "truth": truth,
        "margin": answer.margin,
        "unreadable": says_yes is None or says_yes is not stated_answer(answer.text),
    }


def caption_tally(answer: Answer) -> dict[str, Any]:
    words = re.findall(r"\w+", answer.text.lower())
    phrases = [tuple(words[start : start + _PHRASE]) for start in range(len(words) - _PHRASE + 1)]
    return {
        "captions": 1,
        "empty": not words,
        "words": len(answer.text.split()),
        "phrases": len(phrases),
        "repeats": len(phrases) - len(set(phrases)),
        "cut_off": answer.cut_off,
    }
