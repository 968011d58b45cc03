"""Each tagger, on a few words of data laid out as its source installs them."""

import json
import pickle
import shutil

import nltk
import pytest

from crg_kernels.errors import InputError
from crg_kernels.evaluation.lemmas import analyser, tagged_words

TAGS = {"mice": "NNS", "chased": "VBD", "dogs": "NNS"}
TAGGER = {"weights": {}, "tagdict": TAGS, "classes": ["NNS", "VBD"]}
PICKLE = "taggers/averaged_perceptron_tagger/averaged_perceptron_tagger.pickle"


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A data folder with WordNet alone."""
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(nltk, "download", lambda *_, **__: False)
    files = {"index.noun": "dog n 1\nmouse n 1\n", "index.verb": "chase v 1\n", "noun.exc": "mice mouse\n"}
    for kind in ("noun", "verb", "adj", "adv"):
        for name in (f"index.{kind}", f"{kind}.exc"):
            save(tmp_path / "corpora" / "wordnet" / name, files.get(name, "").encode())
    analyser.cache_clear()
    yield tmp_path
    analyser.cache_clear()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def install_as_nltk_does(data):
    name = "averaged_perceptron_tagger_eng"
    for part, value in TAGGER.items():
        save(data / "taggers" / name / f"{name}.{part}.json", json.dumps(value).encode())
    shutil.make_archive(data / "corpora" / "wordnet", "zip", data / "corpora", "wordnet")
    shutil.rmtree(data / "corpora" / "wordnet")


def install_as_conda_does(data):
    save(data / PICKLE, pickle.dumps(({}, TAGS, set(TAGS.values())), protocol=2))
    for file in [path for path in data.rglob("*") if path.is_file()]:
        file.chmod(0o664)
        (data / file.name).hardlink_to(file)


@pytest.mark.parametrize(
    ("tagger", "install"),
    [("nltk", install_as_nltk_does), ("nltk-pickle", install_as_conda_does), ("bundled", shutil.rmtree)],
)
def test_each_tagger_finds_lemmas_and_nouns(data, tagger, install):
    install(data)
    found = [(word.lemma, word.noun) for word in tagged_words("dogs chased mice", tagger)]
    assert found[1:] == [("chase", False), ("mouse", tagger != "bundled")]  # bundled goes by a final s.
    assert found[0] == ("dog", True)


@pytest.mark.parametrize("tagger", ["nltk", "nltk-pickle"])
def test_missing_data_is_named_with_the_way_out(data, tagger):
    with pytest.raises(InputError, match=r"averaged_perceptron_tagger.*--tagger bundled"):
        analyser(tagger)


def test_a_pickle_that_names_a_function_is_refused(data):
    save(data / PICKLE, pickle.dumps(print))
    with pytest.raises(InputError, match=r"asks to run builtins\.print"):
        analyser("nltk-pickle")
