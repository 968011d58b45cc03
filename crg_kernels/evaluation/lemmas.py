"""The words of an English text, with their kinds and lemmas."""

import pickle
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

import nltk
import simplemma

from crg_kernels.errors import InputError

Tagger = Literal["nltk", "nltk-pickle", "bundled"]
_WORDNET_KINDS = {"J": "a", "V": "v", "R": "r"}
_REMEDY = (
    "Install it and set NLTK_DATA; for conda-forge's nltk_data, also pass --tagger nltk-pickle. Or pass "
    "--tagger bundled, which needs no data and scores about 4% of captions differently."
)


class Word(NamedTuple):
    text: str
    lemma: str
    noun: bool
    start: int


def words(text: str, tagger: Tagger) -> Iterator[Word]:
    tokens = [
        x
        for line in nltk.PunktSentenceTokenizer().tokenize(text)
        for x in nltk.NLTKWordTokenizer().tokenize(line)
    ]
    end = 0
    for token, (lemma, noun) in zip(tokens, analyser(tagger)(tokens), strict=True):
        if token not in ("``", "''") and (start := text.find(token, end)) >= 0:  # NLTK respells quotes.
            end = start + len(token)
        yield Word(token, lemma, noun, end - len(token))


@cache
def analyser(tagger: Tagger) -> Callable[[list[str]], list[tuple[str, bool]]]:
    """Gives each token's lemma, and whether it is a noun."""
    if tagger == "bundled":
        return lambda tokens: list(map(_without_context, tokens))
    _nltk_data("corpora/wordnet")
    lemma = cache(nltk.WordNetLemmatizer().lemmatize)
    if tagger == "nltk":
        _nltk_data("taggers/averaged_perceptron_tagger_eng")
        model = nltk.PerceptronTagger()
    else:
        with (
            _nltk_data("taggers/averaged_perceptron_tagger")
            .join("averaged_perceptron_tagger.pickle")
            .open() as file
        ):
            model = nltk.PerceptronTagger.decode_json_obj(_PlainData(file).load())
    return lambda tokens: [
        (lemma(token, _WORDNET_KINDS.get(tag[0], "n")), tag.startswith("NN"))
        for token, tag in model.tag(tokens)
    ]


@cache
def _without_context(token: str) -> tuple[str, bool]:
    lemma = token if token == "men" else simplemma.lemmatize(token, "en")  # WordNet keeps "men" too.
    return lemma.lower() if token.islower() else lemma, lemma == token or token.endswith("s")


def _nltk_data(name: str) -> Any:
    """NLTK checks what it downloads against its own index."""
    for downloaded in (False, True):
        for resource in (name, f"{name}.zip"):
            try:
                return nltk.data.find(resource)
            except LookupError:
                continue
        if downloaded or not nltk.download(name.split("/")[1], quiet=True):
            break
    raise InputError(f"Scoring captions needs NLTK's {name}, which did not download. {_REMEDY}")


class _PlainData(pickle.Unpickler):
    """It can build a set, and call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in (("builtins", "set"), ("__builtin__", "set")):
            raise InputError(
                f"NLTK's tagger file asks to run {module}.{name}, so it is not the official one."
            )
        return set
