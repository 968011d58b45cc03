"""The words of an English text, with their kinds and lemmas."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Literal, NamedTuple

from crg_kernels.extras import require_extra

Tagger = Literal["nltk", "nltk-pickle", "bundled"]


class TaggedWord(NamedTuple):
    text: str
    lemma: str
    noun: bool
    start: int


def tagged_words(text: str, tagger: Tagger) -> Iterator[TaggedWord]:
    analyse = analyser(tagger)
    tokens = _tokens(text)
    end = 0
    for token, (lemma, noun) in zip(tokens, analyse(tokens), strict=True):
        if token not in ("``", "''") and (start := text.find(token, end)) >= 0:  # NLTK respells quotes.
            end = start + len(token)
        yield TaggedWord(token, lemma, noun, end - len(token))


@cache
def analyser(tagger: Tagger) -> Callable[[list[str]], list[tuple[str, bool]]]:
    """Gives each token's lemma, and whether it is a noun."""
    require_extra("eval", "nltk")
    if tagger == "bundled":
        require_extra("eval", "simplemma")
        return lambda tokens: list(map(_without_context, tokens))
    from crg_kernels.evaluation.nltk_data import load_analyser

    return load_analyser(pickled=tagger == "nltk-pickle")


def _tokens(text: str) -> list[str]:
    import nltk

    sentences = nltk.PunktSentenceTokenizer().tokenize(text)
    return [token for sentence in sentences for token in nltk.NLTKWordTokenizer().tokenize(sentence)]


@cache
def _without_context(token: str) -> tuple[str, bool]:
    import simplemma

    lemma = token if token == "men" else simplemma.lemmatize(token, "en")  # WordNet keeps "men" too.
    is_noun = lemma == token or token.endswith("s")
    return (lemma.lower() if token.islower() else lemma), is_noun
