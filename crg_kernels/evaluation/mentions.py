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
_COLOURS = ("orange",)
_ANY_KIND = ("seat",)  # A noun before it makes it something else than a chair.
_POSSESSIVE = ("'s", "’", "'")
_ARTICLES = ("a", "an", "the")
_EDGE = TaggedWord(text="", lemma="", noun=False, start=0)


class Mention(NamedTuple):
    name: str  # The object's class.
    start: int  # Where it stands in the caption.
    end: int
    is_strict: bool  # Whether the word is used here as the object's name.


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
        longest, start = max(map(len, self._phrases)), 0
        while start < len(words):
            for size in range(longest, 0, -1):
                phrase = words[start : start + size]
                if (name := self._meaning(phrase)) is not None:
                    break
            end = start + len(phrase)
            if name:
                before, after = (
                    words[start - 1] if start else _EDGE,
                    words[end] if end < len(words) else _EDGE,
                )
                is_strict = self._names_object(name, before, phrase[-1], after)
                yield Mention(name, phrase[0].start, phrase[-1].start + len(phrase[-1].text), is_strict)
            start = end

    def _names_object(self, name: str, before: TaggedWord, word: TaggedWord, after: TaggedWord) -> bool:
        """Not in "seated", "orange fur", "telephone pole", "driver's seat" or "blue skies"."""
        qualifies_another = after.noun and self.classes.get(after.lemma) != self.classes.get(name)
        if qualifies_another or after.text in _POSSESSIVE or (word.text, word.lemma) == ("skies", "ski"):
            return False
        if word.text in _COLOURS:
            return before.text in _ARTICLES and after.text not in ("and", ",")
        if name in _ANY_KIND and (before.noun or before.text in _POSSESSIVE):
            return False
        return word.noun or before.text in _ARTICLES

    def _meaning(self, phrase: list[TaggedWord]) -> str | None:
        lemmas = tuple(word.lemma for word in phrase)
        if self._tagger == "bundled" and lemmas not in self._phrases:  # It takes "potted" for a verb.
            lemmas = (*(word.text for word in phrase[:-1]), lemmas[-1])
        return self._phrases.get(lemmas)
