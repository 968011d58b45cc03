"""Each benchmark's rules, on answers small enough to score by hand."""

import json

import numpy as np
import pytest
import spacy

from crg_kernels.evaluation.benchmarks.mme import TASKS
from crg_kernels.evaluation.benchmarks.pope import build_questions
from crg_kernels.evaluation.labels import Photo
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
        [100 / 3, 100 / 3, 50, 100 / 6]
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
        (QUESTIONS, "answers.jsonl, line 1: this holds the question"),
        ([x | {"prompt": "Is there a cow?"} for x in ANSWERS], "answers.jsonl, line 1: this answers"),
    ],
)
def test_wrong_answers_files_are_named_with_their_row(score, pope, rows, cause):
    write_lines(pope[1], rows)
    assert cause in score(*pope)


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


def test_amber_covers_by_relation_and_similarity_and_takes_no_as_positive(score, tmp_path):
    vectors = spacy.blank("en")
    for word, vector in {"sea": [1, 0], "ocean": [1, 0.1], "dog": [0, 1]}.items():
        vectors.vocab.set_vector(word, np.array(vector, "f"))
    vectors.to_disk(tmp_path / "vectors")
    related = {"person": ["man"], "sea": [], "ocean": [], "dog": [], "tree": [], "sign": [], "cloud": []}
    (tmp_path / "relation.json").write_text(json.dumps(related))
    (tmp_path / "safe_words.txt").write_text("sign\n")
    labels = [{"id": 1, "type": "generative", "truth": ["person", "sea", "tree"], "hallu": ["dog", "cloud"]}]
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
