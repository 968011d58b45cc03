"""NLTK's tagger and WordNet, read from its data folders as plain data.

conda installs files as group-writable hard links, which NLTK's own loaders refuse. Nothing that is
read here can run code, so these files get the same trust as the labels.
"""

import json
import pickle
import zipfile
from collections.abc import Callable
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import nltk
from nltk.corpus.reader.wordnet import WordNetCorpusReader

from crg_kernels.errors import InputError

_WORDNET_FILES = {"n": "noun", "v": "verb", "a": "adj", "r": "adv"}
_WORDNET_KINDS = {"J": "a", "V": "v", "R": "r"}  # By a tag's first letter. The rest count as nouns.
_REMEDY = (
    "Install it and set NLTK_DATA; for conda-forge's nltk_data, also pass --tagger nltk-pickle. Or pass "
    "--tagger bundled, which needs no data and scores about 4% of captions differently."
)


def load_analyser(pickled: bool) -> Callable[[list[str]], list[tuple[str, bool]]]:
    try:
        wordnet = WordNet(package("corpora", "wordnet"))
        tagger = nltk.PerceptronTagger.decode_json_obj(_pickled_tagger() if pickled else _json_tagger())
    except (OSError, EOFError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot load NLTK's data: {error}. {_REMEDY}") from error

    def analyse(tokens: list[str]) -> list[tuple[str, bool]]:
        return [(wordnet.lemma(token, tag), tag.startswith("NN")) for token, tag in tagger.tag(tokens)]

    return analyse


class WordNet:
    """The lemmas of NLTK's WordNetLemmatizer."""

    def __init__(self, folder: Traversable) -> None:
        self._lemmas, self._irregular = {}, {}
        for kind, name in _WORDNET_FILES.items():
            index = (folder / f"index.{name}").read_text(encoding="utf-8").splitlines()
            self._lemmas[kind] = {line.partition(" ")[0] for line in index}
            exceptions = (folder / f"{name}.exc").read_text(encoding="utf-8").splitlines()
            self._irregular[kind] = {form: lemmas for form, *lemmas in map(str.split, exceptions)}

    def lemma(self, word: str, tag: str) -> str:
        kind = _WORDNET_KINDS.get(tag[0], "n")
        endings = WordNetCorpusReader.MORPHOLOGICAL_SUBSTITUTIONS[kind]
        regular = [word.removesuffix(old) + new for old, new in endings if word.endswith(old)]
        candidates = [word, *self._irregular[kind].get(word, regular)]
        known = [form for form in candidates if form and form in self._lemmas[kind]]
        return min(known, key=len, default=word)


def _json_tagger() -> list[Any]:
    name = "averaged_perceptron_tagger_eng"
    folder = package("taggers", name)
    parts = ("weights", "tagdict", "classes")
    return [json.loads((folder / f"{name}.{part}.json").read_bytes()) for part in parts]


def _pickled_tagger() -> Any:
    name = "averaged_perceptron_tagger"
    with (package("taggers", name) / f"{name}.pickle").open("rb") as file:
        return _PlainData(file).load()


def package(group: str, name: str) -> Traversable:
    if (folder := _installed(group, name)) is None:
        nltk.download(name, quiet=True)  # It checks the download against its own index.
        folder = _installed(group, name)
    if folder is None:
        raise FileNotFoundError(f"{group}/{name} is not installed, and did not download")
    return folder


def _installed(group: str, name: str) -> Traversable | None:
    for root in nltk.data.path:
        if (folder := Path(root, group, name)).is_dir():
            return folder
        if (archive := Path(root, group, f"{name}.zip")).is_file():
            return zipfile.Path(archive, f"{name}/")
    return None


class _PlainData(pickle.Unpickler):
    """It can build a set, and call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in (("builtins", "set"), ("__builtin__", "set")):
            raise pickle.UnpicklingError(
                f"the tagger's file asks to run {module}.{name}, so it is not the official one"
            )
        return set
