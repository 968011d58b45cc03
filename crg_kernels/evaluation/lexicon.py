"""Derives the nouns for visible things from WordNet 3.0: `python -m crg_kernels.evaluation.lexicon`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

from crg_kernels.evaluation.nltk_data import package
from crg_kernels.text import things

# WordNet numbers its kinds of word, and the topics of its senses.
_KINDS = {"1": "noun", "2": "verb", "3": "adjective", "4": "adverb", "5": "adjective"}
_ANIMAL, _ARTIFACT, _BODY, _FOOD, _PERSON, _PLANT = 5, 6, 8, 13, 18, 20
# Most nouns of two letters are words of other languages too.
_SPELLING = re.compile("[a-z]{3,}|[a-z]+_[a-z]+|tv")
_INSTANCE_OF = "@i"
_LEAST_SHARE = 0.125  # Of a noun's uses. WordNet counted them in prose, which names few visible things.
# These speak of the picture, or of nothing in particular.
_NO_THING = frozenset(
    """area back backdrop background border bottom center centre color colour composition corner design detail
    display edge element end figure focus foreground frame front ground image individual item layer layout
    line middle mix mixture model object palette part patch pattern perspective photo photograph picture piece
    place point representation scene section set setup shot side space spot structure subject surface system
    top type unit view viewer way work""".split()  # noqa: SIM905
)


def entries(wordnet: Traversable) -> Iterator[str]:
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for line in (wordnet / "index.sense").read_text(encoding="utf-8").splitlines():
        key, _, _, counted = line.split()
        lemma, kind, topic, *_ = re.split("[%:]", key)
        weight = int(counted) + 1
        uses[lemma][_KINDS[kind]] += weight
        if _is_visible(lemma, int(topic), int(counted)):
            uses[lemma]["visible"] += weight
        elif int(topic) == _BODY:
            uses[lemma]["body"] += weight
    left_out = _names(wordnet) | _NO_THING | {f"{word}s" for word in _NO_THING}
    for lemma, count in uses.items():
        is_plain = _SPELLING.fullmatch(lemma) and lemma not in left_out
        # Most words in -ing are verbs more often than things.
        least = max(count["noun"] / 2, 6) if re.fullmatch(".{3,}ing", lemma) else _LEAST_SHARE * count["noun"]
        is_a_thing = count["visible"] >= least and count["visible"] > count["body"]
        stems = (lemma, lemma.removesuffix("er"))  # As in "a light colour" and "a lighter shade".
        is_an_adjective = any(uses.get(stem, Counter())["adjective"] > count["noun"] / 3 for stem in stems)
        if is_plain and is_a_thing and not is_an_adjective and count["noun"] > count["adverb"]:
            yield lemma.replace("_", " ") + things.OFTEN_A_VERB * (count["verb"] > count["noun"])


def _is_visible(lemma: str, topic: int, counted: int) -> bool:
    """Rare words for people and the two-word names of species would double the list."""
    if "_" in lemma:
        return topic in (_ARTIFACT, _FOOD)
    return topic in (_ANIMAL, _ARTIFACT, _FOOD, _PLANT) or (topic == _PERSON and counted > 0)


def _names(wordnet: Traversable) -> set[str]:
    """The nouns that are always capitalised, in lower case. A kind of product, such as a TV, is no name."""
    capitalised, common = set[str](), set[str]()
    for line in (wordnet / "data.noun").read_text(encoding="utf-8").splitlines():
        if not line.startswith(" "):
            _, topic, _, count, *rest = line.split()
            is_product = int(topic) == _ARTIFACT and _INSTANCE_OF not in rest
            for spelling in rest[: 2 * int(count, 16) : 2]:
                (common if spelling.islower() or is_product else capitalised).add(spelling.lower())
    return capitalised - common


def main() -> None:
    wordnet = package("corpora", "wordnet")
    licence = (wordnet / "LICENSE").read_text(encoding="utf-8").splitlines()
    header = ["Derived from WordNet by crg_kernels.evaluation.lexicon, under this licence.", "", *licence]
    lines = [*(f"# {line}".strip() for line in header), *entries(wordnet)]
    Path(things.__file__).with_suffix(".txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
