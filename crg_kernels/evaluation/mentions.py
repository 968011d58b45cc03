"""Which objects a caption names, by CHAIR's rules."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from crg_kernels.errors import InputError
from crg_kernels.evaluation.labels import class_name
from crg_kernels.evaluation.lemmas import TaggedWord, Tagger, tagged_words
from crg_kernels.io.records import read_lines

_ANIMALS = (
    "bird",
    "cat",
    "dog",
    "horse",
    "sheep",
    "cow",
    "elephant",
    "bear",
    "zebra",
    "giraffe",
    "animal",
    "cub",
)
# Pairs in which one word would be taken for an object of its own, and the word that each stands for.
_PAIRS = {(age, animal): animal for age in ("baby", "adult") for animal in _ANIMALS} | {
    ("passenger", "jet"): "jet",
    ("passenger", "train"): "train",
    ("toilet", "seat"): "toilet",
    ("train", "track"): "",
    ("home", "plate"): "",
}


class Mention(NamedTuple):
    name: str  # The object's class.
    start: int  # Where it stands in the caption.
    end: int


def _synonyms(line: str) -> list[str]:
    """As in the official scorer, "iPhone" and a word after two spaces stay as they are, and match nothing."""
    names = re.split(", ?", unicodedata.normalize("NFKC", line).strip())
    return [name if name.startswith(" ") or name == "iPhone" else class_name(name) for name in names]


class Synonyms:
    """From a file with a class on each line: its name, and then other words for it."""

    def __init__(self, path: Path, tagger: Tagger) -> None:
        self._tagger = tagger
        lines = [_synonyms(line) for line, _ in read_lines(path)]
        if not lines:
            raise InputError(f"{path} is empty.")
        self.classes = {word: line[0] for line in lines for word in line if word}
        # The official scorer joins no more than two words, so "stove top oven" counts twice.
        phrases = {tuple(word.split(" ")): word for word in self.classes if word.count(" ") < 2}
        self._phrases = phrases | _PAIRS

    def add(self, names: Sequence[str]) -> None:
        """Make each name a class of its own."""
        self.classes |= {name: name for name in names}
        self._phrases |= {tuple(name.split(" ")): name for name in names}

    def mentions(self, caption: str) -> list[Mention]:
        found = list(self._find(caption.lower()))
        if any(word.name == "toilet" for word in found):
            found = [word for word in found if word.name != "seat"]
        return [word._replace(name=self.classes[word.name]) for word in found if word.name in self.classes]

    def _find(self, text: str) -> Iterator[Mention]:
        """At each word, the longest phrase that starts there."""
        words = list(tagged_words(text, self._tagger))
        longest = max(map(len, self._phrases))
        while words:
            for size in range(longest, 0, -1):
                phrase = words[:size]
                if (name := self._meaning(phrase)) is not None:
                    break
            if name:
                yield Mention(name, phrase[0].start, phrase[-1].start + len(phrase[-1].text))
            del words[: len(phrase)]

    def _meaning(self, phrase: list[TaggedWord]) -> str | None:
        lemmas = tuple(word.lemma for word in phrase)
        if self._tagger == "bundled" and lemmas not in self._phrases:  # It takes "potted" for a verb.
            lemmas = (*(word.text for word in phrase[:-1]), lemmas[-1])
        return self._phrases.get(lemmas)
