"""Jobs and evaluation from Python, on a loaded model."""

import json

import pytest
from PIL import Image

import crg_kernels as crg
from crg_kernels import evaluation, jobs
from crg_kernels.inputs.chat import Chat
from crg_kernels.jobs.selection import select, select_one
from tests import checkpoint, tiny
from tests.own_method import ByTextEffect


def test_answers_are_those_of_generate_and_resume_until_a_weight_changes(album, tmp_path):
    model, processor, method = tiny.model(), checkpoint.processor(), ByTextEffect(heads=3)
    inputs = [str(album.images), jobs.Request("mine", [album.images / "0.png"], "the dog", 6)]
    options, made = {"output": tmp_path / "out.jsonl", "max_new_tokens": 6}, []
    records = jobs.answer(model, processor, inputs, method=method, **options)
    assert [record["id"] for record in records] == [*(f"{n}.png" for n in range(8)), "mine"]
    assert {record["method"] for record in records} == {"ByTextEffect"}
    with crg.enable(model, processor, method=method):
        prompt = Chat(model, processor).inputs([Image.open(album.images / "0.png")], "the dog", 6)
        ids = model.generate(**prompt, max_new_tokens=6)
        assert records[-1]["text"] == processor.decode(ids[0, -6:], skip_special_tokens=True).strip()
        assert jobs.answer(model, processor, inputs[1:])[0] == records[-1]
        assert jobs.answer(model, processor, inputs, on_record=made.append, **options) == records
    assert not made
    with pytest.raises(crg.InputError, match="method was 'ByTextEffect'"):
        jobs.answer(model, processor, inputs, **options)
    model.lm_head.weight.data[0, 0] += 1
    with pytest.raises(crg.InputError, match="loaded weights"):
        jobs.answer(model, processor, inputs, method=method, **options)


def test_a_non_finite_answer_is_recorded_as_a_failure(photo):
    model = tiny.model()
    model.model.multi_modal_projector.linear_1.bias.data[0] = float("nan")
    (record,) = jobs.answer(model, checkpoint.processor(), photo, method="gating", max_new_tokens=2)
    assert "non-finite" in record["error"]


def test_evaluate_labels_instances_and_score_agrees(album, tmp_path):
    data = {"labels": str(album.labels), "tagger": "bundled"}
    methods = {"mine": ByTextEffect(heads=1), "paper": crg.RouteGating(gamma=0.7)}
    options = {"methods": methods, "output": tmp_path, "max_new_tokens": 8, "limit": 3}
    report = evaluation.evaluate(
        tiny.model(), checkpoint.processor(), "chair", album.images, **options, **data
    )
    mine = report["methods"]["mine"]
    assert (mine["title"], list(mine["controls"])) == (
        "mine (ByTextEffect, heads=1)",
        ["random heads", "cut short", "cut to the same recall"],
    )
    assert "| paper (gating, gamma=0.7) |" in (tmp_path / "report.md").read_text()
    scored = evaluation.score("chair", tmp_path / "answers.jsonl", method="mine", subset=True, **data)
    assert scored["recall"] == mine["metrics"]["recall"]


def test_tune_returns_its_report_and_writes_a_preset(album, tmp_path):
    options = {"trials": 1, "max_new_tokens": 4, "random_heads": False, "output": tmp_path / "mine.json"}
    data = {"labels": album.labels, "tagger": "bundled"}
    report = evaluation.tune(
        tiny.model(), checkpoint.processor(), album.images, method="pai", **options, **data
    )
    assert json.loads(options["output"].read_text())["settings"] == report["chosen"]
    assert crg.CRGConfig(options["output"]).method == crg.PAI()


def test_a_setting_goes_to_each_method_that_has_it():
    settings = {"layers": (1, 2), "gamma": 0.7, "alpha": 2, "trigger": "content", "decoder": "general"}
    configs = select(["greedy", "crg", "paper-first", "vcd", "paper+vcd"], settings, seed=5)
    gating = {"layers": (1, 2), "gamma": 0.7}
    assert configs["greedy"].method.layers is None
    assert configs["crg"].method == crg.RouteGating(**gating, trigger="content", spare_yes_no=True)
    assert configs["paper-first"].method == crg.RouteGating(**gating, trigger="first")
    assert configs["vcd"].method == crg.VCD(alpha=2, seed=5)
    assert configs["paper+vcd"] == crg.CRGConfig(method="gating+vcd", seed=5, **settings)
    assert select_one("crg+vcd", {"alpha": 2}) == crg.CRGConfig(method="verify+vcd", alpha=2)
    assert {config.decoder for config in configs.values()} == {"general"}


def test_a_presets_settings_go_to_the_papers_variants(tmp_path):
    preset = tmp_path / "mine.json"
    preset.write_text('{"format_version": 2, "settings": {"method": "gating", "gamma": 0.7}}')
    assert select(["crg", str(preset)], {"preset": "paper"})[str(preset)].gamma == 0.7
    assert select_one("paper-a", {"preset": preset}).method == crg.RouteGating(gamma=0.7, conflict_b=None)
    assert select_one(f"{preset}+vcd", {"max_heads": 2}) == crg.CRGConfig(
        method="gating+vcd", gamma=0.7, max_heads=2
    )


@pytest.mark.parametrize(
    ("methods", "settings"),
    [
        (["paper", "vcd"], {"evidence": 1}),
        (["greedy", "vcd"], {"layers": (1, 2)}),
        ([None], {"alpha": 2, "layers": (1, 2)}),
        (["paper-first"], {"trigger": "all"}),
        (["contrast"], {"preset": "paper"}),
        (["crg", "paper"], {"alpha": 2}),
    ],
)
def test_a_setting_that_no_method_has_is_an_error(methods, settings):
    with pytest.raises(crg.InputError, match="does not apply"):
        select(methods, settings)


def test_two_methods_cannot_share_a_label():
    with pytest.raises(crg.InputError, match="Two different methods"):
        select([crg.VCD(), crg.VCD(alpha=2)], {})
