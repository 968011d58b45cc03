"""crg eval, tune, calibrate and agreement, on the tiny checkpoint."""

import json

import pytest
import torch
from PIL import Image

import crg_kernels
from crg_kernels.hf.loading import Checkpoint
from crg_kernels.jobs.selection import PAPER_VARIANTS
from tests import albums, checkpoint, tiny

pytestmark = pytest.mark.filterwarnings("ignore:objective='yes_no'")


def test_every_method_runs_beside_greedy_and_a_rerun_loads_no_model(crg, album, tmp_path, monkeypatch):
    names = ["crg", *PAPER_VARIANTS, "vcd", "pai", "crg+vcd"]
    options = (*album.options, "--output", tmp_path / "out", "--max-new-tokens", 8, "--limit", 4)
    arguments = (
        "eval",
        "chair",
        *options,
        *(x for name in names for x in ("--method", name)),
        "--no-random-heads",
    )
    report = json.loads(crg(*arguments, "--json").stdout)
    assert list(report["methods"]) == ["greedy", *names]
    assert (
        report["methods"]["greedy"]["metrics"]["changed"]
        == 0
        < report["methods"]["paper"]["metrics"]["changed"]
    )
    assert report["settings"]["paper-a"]["conflict_b"] is None
    assert torch.__version__.startswith(report["machine"]["torch"])
    assert report == json.loads((tmp_path / "out" / "report.json").read_text())
    assert "| Method | CHAIRi, distinct |" in (tmp_path / "out" / "report.md").read_text()

    monkeypatch.setattr(Checkpoint, "load", None)
    assert "cut short" in crg(*arguments).stdout
    assert "max_new_tokens was 8 and is now 9" in crg(*arguments, "--max-new-tokens", 9).stderr
    answers = ("chair", tmp_path / "out" / "answers.jsonl", *album.options[2:], "--subset", "--json")
    scored = json.loads(crg("score", *answers, "--method", "vcd", model=None).stdout)
    assert scored["recall"] == report["methods"]["vcd"]["metrics"]["recall"]


def test_random_heads_change_about_as_many_tokens_as_their_method(crg, album, tmp_path):
    options = ("--output", tmp_path, "--max-new-tokens", 24, "--preset", "paper", "--max-heads", 1, "--json")
    found = json.loads(crg("eval", "chair", *album.options, *options).stdout)["methods"]["gating"]
    assert found["controls"]["random heads"]["metrics"]["changed"] == pytest.approx(
        found["metrics"]["changed"], rel=0.3
    )


def test_pope_questions_are_built_and_answered_as_one_by_one(crg, album, tmp_path):
    report = json.loads(
        crg("eval", "pope", *album.options, "--output", tmp_path, "--limit", 2, "--json").stdout
    )
    paper = report["methods"]["paper"]
    assert (report["items"], list(paper["controls"])) == (12, ["random heads", "constant bias"])
    assert paper["controls"]["constant bias"]["metrics"]["yes_rate"] == paper["metrics"]["yes_rate"]
    processor, config = checkpoint.processor(), crg_kernels.CRGConfig("paper", objective="yes_no")
    for record in [x for x in albums.read_lines(tmp_path / "answers.jsonl") if x["method"] == "paper"][::4]:
        inputs = processor(
            Image.open(record["images"][0]),
            f"USER: <image>{record['prompt']} ASSISTANT:",
            return_tensors="pt",
        )
        ids = crg_kernels.reference.generate(tiny.model(), inputs, config, 16, processor=processor)
        assert record["text"] == processor.decode(ids[0, -16:], skip_special_tokens=True).strip()


def test_a_missing_image_folder_is_named_before_any_model_loads(crg, album, tmp_path):
    result = crg("eval", "chair", *album.options, "--images", tmp_path / "none", model=tmp_path / "no model")
    assert "no image folder" in result.stderr
    assert "labels.jsonl, line" in result.stderr


def test_tune_keeps_the_default_on_noise_and_writes_a_preset_that_loads(crg, album, photo, tmp_path):
    preset = tmp_path / "mine.json"
    arguments = (
        "tune",
        *album.options,
        "--output",
        preset,
        "--trials",
        3,
        "--max-new-tokens",
        24,
        "--no-random-heads",
    )
    report = json.loads(crg(*arguments, "--json").stdout)
    assert (report["kept_default"], len(report["trials"]), report["images"]) == (True, 3, 4)
    assert crg_kernels.CRGConfig(preset=preset) == crg_kernels.CRGConfig()
    assert crg("generate", photo, "--preset", preset, "--max-new-tokens", 2).exit_code == 0
    records = albums.read_lines(tmp_path / "mine-tuning" / "answers.jsonl")
    judged = {x["id"] for x in records if x["method"] == "default"}
    assert judged.isdisjoint(x["id"] for x in records if x["method"] == report["trials"][-1]["name"])
    assert "smallest effect" in crg(*arguments).stdout
    assert albums.read_lines(tmp_path / "mine-tuning" / "answers.jsonl") == records


def test_a_calibration_lets_generate_mark_and_drop(crg, tmp_path):
    album = albums.save(tmp_path / "album", 32)
    generate = ("generate", album.images / "0.png", "--max-new-tokens", 64, "--max-heads", 0)
    calibrate = ("calibrate", *album.options, "--output", tmp_path, "--max-new-tokens", 64, "--catch", 0.9)
    assert "Use more photos" in crg(*calibrate, "--limit", 4).stderr
    report = json.loads(crg(*calibrate, "--json").stdout)
    assert report["marks"]["invented objects marked"]["value"] > 50
    assert (tmp_path / "calibration.png").stat().st_size
    generate += ("--calibration", tmp_path / "calibration.json")
    record = json.loads(crg(*generate, "--mark-doubtful", "--json").stdout)
    assert record["text"].count("(?)") == sum(word["doubtful"] for word in record["words"]) > 0
    assert len(crg(*generate, "--drop-doubtful").stdout) < len(record["whole_text"])


def test_the_harm_suite_counts_the_answers_that_a_method_changes(crg, album, tmp_path):
    options = ("--images", album.images, "--output", tmp_path / "harm", "--max-new-tokens", 6, "--json")
    report = json.loads(crg("eval", "harm", *options, "--method", "verify", "--method", "paper").stdout)
    records = albums.read_lines(tmp_path / "harm" / "answers.jsonl")
    texts = {(record["id"], record["method"]): record["text"] for record in records}
    same = [text == texts[key, "greedy"] for (key, method), text in texts.items() if method == "paper"]
    assert report["items"] == len(same) >= 60
    assert report["methods"]["paper"]["metrics"]["unchanged"] == pytest.approx(100 * sum(same) / len(same))
    assert not all(same)
    assert report["methods"]["verify"]["metrics"]["transcription/unchanged"] == 100
    assert (
        "run it with crg eval" in crg("score", "harm", tmp_path / "harm" / "answers.jsonl", model=None).stderr
    )


def test_first_order_effects_agree_with_exact_ones(crg, album):
    rows = json.loads(crg("agreement", *album.options, "--limit", 3, "--json").stdout)["rows"]
    assert [row["route"] for row in rows[:3]] == ["visual", "text", "both"]
    assert rows[0]["spearman"] > 0.5
