"""Each benchmark's rules, on answers small enough to score by hand."""

import json
import sys

import numpy as np
import pytest
import spacy

from crg_kernels.evaluation.benchmarks.mme import TASKS
from crg_kernels.evaluation.benchmarks.pope import build_questions
from crg_kernels.evaluation.labels import Photo
from crg_kernels.evaluation.lemmas import analyser
from crg_kernels.evaluation.mentions import Synonyms
from tests.albums import write_lines

SAID = ["Yes, there is.", "No.", "There is not a cat.", "", "I see one. No doubt.", "no, none"]
QUESTIONS = [
    {
        "question_id": n + 1,
        "image": "a.jpg",
        "text": f"Is there a thing{n}?",
        "label": "yes" if n < 3 else "no",
    }
    for n in range(6)
]
ANSWERS = [{"question_id": n + 1, "answer": text} for n, text in enumerate(SAID)]
SYNONYMS = "person, man, baby\ndog, puppy\nhot dog\nchair, seat\ntoilet\ntrain\ncat\n"


@pytest.fixture
def pope(tmp_path):
    return (
        "pope",
        write_lines(tmp_path / "answers.jsonl", ANSWERS),
        "--labels",
        write_lines(tmp_path / "pope.json", QUESTIONS),
    )


def test_pope_reads_answers_as_the_official_script_does(score, pope):
    found = score(*pope)
    assert [found[name] for name in ("tp", "fp", "tn", "fn")] == [1, 2, 1, 2]
    assert [found[name] for name in ("accuracy", "f1", "yes_rate", "unreadable")] == pytest.approx(
        [100 / 3, 100 / 3, 50, 100 / 3]
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: json.dumps(rows, indent=2).encode(),
        lambda rows: "\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"),
        lambda rows: "\n".join(map(json.dumps, rows[::-1])).encode("utf-16"),
        lambda rows: json.dumps([x | {"question_id": str(x["question_id"])} for x in rows]).encode(),
        lambda rows: json.dumps(rows).replace('"yes"', '"Yes"').encode(),
    ],
)
@pytest.mark.parametrize("which", ["answers", "labels"])
def test_files_as_people_save_them_score_the_same(score, pope, save, which):
    expected = score(*pope)
    path, rows = (pope[1], ANSWERS) if which == "answers" else (pope[3], QUESTIONS)
    path.write_bytes(save(rows))
    assert score(*pope) == expected


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (ANSWERS[1:], "answers.jsonl has no answer for '1'"),
        (ANSWERS + ANSWERS[2:3], "answers.jsonl, line 7: '3' is a duplicate of"),
        ([*ANSWERS, {"question_id": 9, "answer": "No"}], "answers.jsonl, line 7: the labels have nothing"),
        ([*ANSWERS[:5], {"question_id": 6}], "answers.jsonl, line 6: there is no field"),
        ([x | {"answer": 1} for x in ANSWERS], "line 1: 'answer' is 1, which is not a valid string."),
        ([x | {"question_id": True} for x in ANSWERS], "is True, which is not a name or a number."),
        (QUESTIONS, "answers.jsonl, line 1: this holds the question"),
        ([x | {"prompt": "Is there a cow?"} for x in ANSWERS], "answers.jsonl, line 1: this answers"),
        ([x | {"image": "b.jpg"} for x in ANSWERS], "answers.jsonl, line 1: this is about 'b.jpg'"),
    ],
)
def test_wrong_answers_files_are_named_with_their_row(score, pope, rows, cause):
    write_lines(pope[1], rows)
    assert cause in score(*pope)


@pytest.mark.parametrize(
    ("text", "yes_rate", "unreadable"),
    [
        ("Yes, and no cat.", 0, 100),
        ("Maybe.", 100, 100),
        ("<think>Let me look", 100, 100),
        ("I am not sure.", 0, 100),
        ("No idea.", 0, 100),
        ("NO", 100, 100),
        ("There is no dog.", 0, 0),
        ("The answer is **yes**.", 100, 0),
    ],
)
def test_pope_counts_unreadable_answers_beside_the_official_score(score, pope, text, yes_rate, unreadable):
    write_lines(pope[1], [row | {"answer": text} for row in ANSWERS])
    found = score(*pope)
    assert (found["yes_rate"], found["unreadable"]) == (yes_rate, unreadable)


@pytest.mark.parametrize("style", ["vcd", "pope", "llava"])
def test_answers_to_all_of_pope_are_scored_on_corrected_labels(score, tmp_path, style):
    corrected = [QUESTIONS[0] | {"label": "no"}, *QUESTIONS[2:]]
    options = ["--labels", write_lines(tmp_path / "repope_popular.json", corrected)]
    rows = [row | {"prompt": row["text"], "text": row["label"]} for row in QUESTIONS]
    if style == "pope":
        rows = [{"question": row["prompt"], "answer": row["text"]} for row in rows]
    if style == "llava":
        rows = [row | {"question_id": 100 + row["question_id"], "category": "popular"} for row in rows]
        asked = [row | {"text": row["prompt"] + "\nUse one word."} for row in rows]
        options += ["--questions", write_lines(tmp_path / "questions.jsonl", asked)]
    answers = write_lines(tmp_path / "answers.jsonl", rows)
    assert "pass --subset" in score("pope", answers, *options)
    found = score("pope", answers, *options, "--subset")
    assert [found[name] for name in ("items", "tp", "fp", "tn", "fn")] == [5, 1, 1, 3, 0]
    assert "lack 1 of the 6 answers" in found["notes"][-1]

    write_lines(options[1], [row | {"text": "Is there a cow?"} for row in corrected])
    assert score("pope", answers, *options, "--subset").startswith("Error:")


def test_labels_that_lack_most_answers_are_refused(score, pope):
    write_lines(pope[3], QUESTIONS[:2])
    assert "line 3: the labels have nothing with the id '3'" in score(*pope, "--subset")


@pytest.mark.parametrize(("negatives", "expected"), [("popular", "e"), ("adversarial", "d")])
def test_built_questions_are_balanced_and_choose_their_negatives(negatives, expected):
    lists = ["abc", "abcd", "efg", "efh", "egh", "e"]
    photos = [Photo(str(n), f"{n}.jpg", tuple(objects), (), "") for n, objects in enumerate(lists)]
    items = [item for item in build_questions(photos, negatives, 0) if item.image in ("0.jpg", "5.jpg")]
    assert [item.truth for item in items] == [True, False] * 3
    asked = [item.prompt.split()[3] for item in items]
    assert sorted(asked[::2]) == list("abc")
    assert asked[1] == expected
    assert len(set(asked)) == 6


@pytest.mark.parametrize(
    ("caption", "names"),
    [
        ("Two Puppies and a man's cat.", ["dog", "person", "cat"]),
        ("A hot dog on a seat.", ["hot dog", "chair"]),
        ("A baby cat by the train tracks.", ["cat"]),
        ("The seat of a toilet.", ["toilet"]),
    ],
)
def test_chairs_rules_for_mentions(tmp_path, caption, names):
    (tmp_path / "synonyms.txt").write_text(SYNONYMS)
    assert [x.name for x in Synonyms(tmp_path / "synonyms.txt", "bundled").mentions(caption)] == names


def test_chair_from_a_list_of_objects_and_from_coco_files(score, tmp_path):
    (tmp_path / "synonyms.txt").write_text(SYNONYMS)
    captions = [
        {"image_id": 2, "caption": "A man."},
        {"image_id": 1, "caption": "A dog, a cat and another cat."},
    ]
    answers = write_lines(tmp_path / "answers.jsonl", captions)
    rows = [{"image_id": 1, "objects": ["dog", "chair"]}, {"image_id": 2, "objects": ["person"]}]
    found = score("chair", answers, "--labels", write_lines(tmp_path / "labels.jsonl", rows))
    expected = {
        "chair_s": 50,
        "chair_i": 50,
        "chair_i_distinct": 100 / 3,
        "recall": 200 / 3,
        "worst_caption": 100,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)

    images = {"images": [{"id": n, "file_name": f"{n}.jpg"} for n in (1, 2)]}
    boxes = [{"id": n, "image_id": 1, "category_id": n} for n in (7, 8)]
    instances = images | {
        "annotations": boxes,
        "categories": [{"id": 7, "name": "dog"}, {"id": 8, "name": "chair"}],
    }
    said = images | {"annotations": [{"id": 1, "image_id": 2, "caption": "A baby smiles."}]}
    files = [
        x
        for n, y in enumerate((instances, said))
        for x in ("--labels", write_lines(tmp_path / f"{n}.json", [y]))
    ]
    assert score("chair", answers, *files) == found


@pytest.mark.parametrize(
    ("benchmark_name", "labels", "cause"),
    [
        (
            "pope",
            QUESTIONS[0] | {"label": "maybe"},
            "'label' is 'maybe', which is not 'yes' or 'no'.",
        ),
        ("chair", {"image_id": 1, "objects": ["dog", " "]}, "which is not a list of names."),
        ("chair", {"annotations": []}, "labels.json: there is no field 'images'."),
        ("chair", {"annotations": [], "images": [1]}, "'images' is [1], which is not a list of objects"),
        ("chair", {"annotations": [], "images": [{"id": []}]}, "entry 1 of images: 'id' is []"),
    ],
)
def test_a_wrong_label_is_named_with_its_place(score, tmp_path, benchmark_name, labels, cause):
    path = write_lines(tmp_path / "labels.json", [labels])
    assert cause in score(benchmark_name, path, "--labels", path)


def test_mme_adds_accuracy_and_the_share_of_whole_pairs(score, tmp_path):
    lines = [
        "a.jpg\tIs it?\tYes\tyes, it is",
        "a.jpg\tIs it not?\tNo\tNope",
        "b.jpg\tIs it?\tYes\tIt is",
        "b.jpg\tNot?\tNo\tNo",
    ]
    for task in TASKS:
        (tmp_path / f"{task}.txt").write_text("\n".join(lines))
    found = score("mme", tmp_path)
    assert (found["perception"], found["cognition"], found["parts"]["OCR"]["score"]) == (1250, 500, 125)
    (tmp_path / "OCR.txt").write_text("\n".join(lines[:3]))
    assert "OCR.txt, line 3" in score("mme", tmp_path)


def test_mme_reads_llavas_answers_by_their_prompts(score, tmp_path):
    lines = [
        "7.jpg\tIs it red?  Please answer yes or no.\tYes",
        '"7.jpg"\t"Is it blue? Please answer yes or no."\t"No"',
    ]
    (tmp_path / "artwork.txt").write_text("\n".join(lines))
    rows = [
        {
            "question_id": "artwork/images/7.png",
            "prompt": "Is it blue?\nUse one word.",
            "text": "Now, let me",
        },
        {"question_id": "artwork/images/7.png", "prompt": "Is it red?\nUse one word.", "text": "Yes"},
    ]
    arguments = ("mme", write_lines(tmp_path / "artwork.jsonl", rows), "--labels", tmp_path, "--subset")
    found = score(*arguments)
    assert (found["perception"], found["unreadable"]) == (200, 50)
    write_lines(arguments[1], [rows[0], rows[1] | {"prompt": "Is it green?"}])
    assert "line 2: the labels do not ask 'Is it green?'" in score(*arguments)


def test_chair_reads_names_as_people_type_them_and_counts_empty_captions(score, tmp_path):
    (tmp_path / "synonyms.txt").write_text("Dog,\u00a0Puppy\ncat\n", encoding="utf-8")
    labels = write_lines(
        tmp_path / "labels.jsonl", [{"image_id": n, "objects": ["ｄog", "Cat."]} for n in (1, 2)]
    )
    captions = {"1": {"image_id": 1, "caption": "A puppy and a cat."}, "2": {"image_id": 2, "caption": " "}}
    found = score(
        "chair", write_lines(tmp_path / "answers.json", [{"imgToEval": captions}]), "--labels", labels
    )
    assert (found["chair_i"], found["recall"], found["empty"]) == (0, 50, 50)


@pytest.mark.parametrize("missing", ["nltk", "simplemma", "pooch"])
def test_a_missing_package_is_named_with_its_extra(score, tmp_path, monkeypatch, missing):
    analyser.cache_clear()
    monkeypatch.setitem(sys.modules, missing, None)
    if missing != "pooch":
        (tmp_path / "synonyms.txt").write_text(SYNONYMS)
    path = write_lines(tmp_path / "both.json", [{"image_id": 1, "objects": ["dog"], "caption": "A dog."}])
    message = score("chair", path, "--labels", path)
    assert f"This needs {missing}" in message
    assert "[eval] extra" in message


def test_yes_no_answers_are_scored_without_any_extra(score, pope, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("crg_kernels.evaluation.")]:
        parent, _, child = name.rpartition(".")
        if parent == "crg_kernels.evaluation":  # A fresh import would replace the attribute for good.
            monkeypatch.delattr(sys.modules[parent], child)
        monkeypatch.delitem(sys.modules, name)
    extras = (
        "matplotlib",
        "nltk",
        "openai",
        "optuna",
        "pooch",
        "requests",
        "scipy",
        "simplemma",
        "sklearn",
        "spacy",
    )
    for name in [*extras, *sys.modules]:
        if name.partition(".")[0] in extras:
            monkeypatch.setitem(sys.modules, name, None)
    assert score(*pope)["tp"] == 1
    (tmp_path / "count.txt").write_text("a.jpg\tOne?\tYes\tYes\na.jpg\tTwo?\tNo\tNo")
    assert score("mme", tmp_path, "--subset")["perception"] == 200
    amber = write_lines(
        tmp_path / "amber.json", [{"id": 1, "type": "relation", "truth": "no", "response": "No"}]
    )
    assert score("amber", amber, "--labels", amber)["f1"] == 100


def test_amber_covers_by_relation_and_similarity_and_takes_no_as_positive(score, tmp_path):
    vectors = spacy.blank("en")
    for word, vector in {"sea": [1, 0], "ocean": [1, 0.1], "dog": [0, 1]}.items():
        vectors.vocab.set_vector(word, np.array(vector, "f"))
    vectors.to_disk(tmp_path / "vectors")
    related = {"person": ["man"], "sea": [], "ocean": [], "dog": [], "tree": [], "sign": [], "cloud": []}
    (tmp_path / "relation.json").write_text(json.dumps(related))
    (tmp_path / "safe_words.txt").write_text("sign\n")
    labels = [{"id": 1, "type": "generative", "truth": ["Person", "sea", "tree"], "hallu": ["dog", "cloud"]}]
    labels += [
        {"id": n, "type": "discriminative-hallucination", "truth": x}
        for n, x in ((2, "no"), (3, "no"), (4, "yes"))
    ]
    (tmp_path / "annotations.json").write_text(json.dumps(labels))
    said = ["A man, dogs and a sign by the ocean.", "No", "Yes", "Yes"]
    answers = write_lines(
        tmp_path / "answers.json", [{"id": n + 1, "response": x} for n, x in enumerate(said)]
    )
    found = score("amber", answers, "--labels", tmp_path, "--vectors", tmp_path / "vectors")
    expected = {"chair": 25, "cover": 200 / 3, "hal": 100, "cog": 50, "precision": 100, "recall": 50}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["amber_score"] == pytest.approx((75 + 200 / 3) / 2)
