"""Each tagger, on a few words of data laid out as its source installs them."""

import json
import pickle
import shutil

import nltk
import pytest

from crg_kernels.errors import InputError
from crg_kernels.evaluation.lemmas import analyser, tagged_words
from crg_kernels.evaluation.mentions import Synonyms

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


@pytest.mark.parametrize(
    ("tagged", "strict"),
    [
        ("an/DT orange/JJ on/IN a/DT seat/NN", ["orange", "chair"]),
        ("orange/JJ fur/NN and/CC a/DT telephone/NN pole/NN", []),
        ("the/DT driver/NN 's/POS seat/NN is/VBZ orange/NN", []),
        ("she/PRP is/VBZ seated/VBN under/IN blue/JJ skies/NNS", []),
        ("a/DT laptop/NN computer/NN", ["laptop", "laptop"]),
    ],
)
def test_the_strict_score_counts_a_word_only_where_it_names_the_object(tagged, strict, tmp_path, monkeypatch):
    tags, lemmas = dict(word.split("/") for word in tagged.split()), {"seated": "seat", "skies": "ski"}

    def analyse(tokens):
        return [(lemmas.get(token, token), tags[token].startswith("NN")) for token in tokens]

    monkeypatch.setattr("crg_kernels.evaluation.lemmas.analyser", lambda _: analyse)
    classes = "orange\nchair, seat\nperson, driver\ncell phone, telephone\nskis, ski\nlaptop, computer"
    save(tmp_path / "synonyms.txt", classes.encode())
    text = " ".join(word.split("/")[0] for word in tagged.split()).replace(" 's", "'s")
    mentions = Synonyms(tmp_path / "synonyms.txt", "nltk").mentions(text)
    assert len(mentions) >= 2
    assert [mention.name for mention in mentions if mention.is_strict] == strict
