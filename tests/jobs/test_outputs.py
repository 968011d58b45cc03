"""Outputs go through links, pipes and devices, keep their modes, and replace only our own files."""

import json
import os
import resource
import shutil
import stat
from contextlib import contextmanager

import pytest

from crg_kernels.errors import InputError
from crg_kernels.evaluation.calibrating.report import plot
from crg_kernels.io.outputs import Format, holds, write_file
from crg_kernels.jobs.journal import Journal
from tests import albums
from tests.jobs.test_resuming import RELEASED

SHORT = ("--max-new-tokens", 2)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_results_go_through_a_link_and_stay_private(crg, album, tmp_path):
    target, link = tmp_path / "target.jsonl", tmp_path / "link.jsonl"
    target.touch(0o600)
    link.symlink_to(target)
    for output in (link, target):
        assert crg("generate", album.images, "--output", output, *SHORT).exit_code == 0
    assert link.is_symlink()
    assert len(albums.read_lines(target)) == 8
    assert mode(target) == mode(tmp_path / "target.jsonl.settings") == 0o600


def test_results_go_into_a_pipe(crg, album, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert crg("generate", album.images, "--output", tmp_path / "pipe", *SHORT).exit_code == 0
        assert [json.loads(line)["id"] for line in reader] == [f"{number}.png" for number in range(8)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["album", "pipe"]


def test_a_descriptor_is_added_to_and_a_hard_link_is_kept(tmp_path):
    log, twin = tmp_path / "log", tmp_path / "twin"
    with log.open("wb", buffering=0) as file:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{file.fileno()}")
        file.write(b"a")
        write_file(tmp_path / "stdout", "b", Format.PRESET)
        file.write(b"c")
    assert log.read_text() == "abc"
    twin.hardlink_to(log)
    write_file(log, "new", format=None)
    assert twin.read_text() == "new"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval", "report.md"),
        ("eval", "report.json"),
        ("eval", "answers.jsonl"),
        ("eval", "answers.jsonl.settings"),
        ("calibrate", "calibration.json"),
        ("calibrate", "calibration.png"),
        ("calibrate", "calibration-report.md"),
        ("tune", "labels.json"),
        ("inspect", "report.html"),
        ("inspect", "data.csv"),
        ("inspect", "model.safetensors"),
        ("profile", "trace.json"),
    ],
)
def test_somebody_elses_file_is_refused_before_the_model_loads(
    crg, album, photo, tmp_path, monkeypatch, command, name
):
    monkeypatch.setattr("crg_kernels.hf.loading.Checkpoint.load", None)
    path = tmp_path / name
    path.write_text('{"my": "work"}')
    arguments = {
        "eval": ("chair", *album.options, "--output", tmp_path),
        "calibrate": (*album.options, "--output", tmp_path),
        "tune": (*album.options, "--output", path),
        "inspect": (photo, "--output", path),
        "profile": (photo, "--trace", path),
    }
    result = crg(command, *arguments[command])
    assert (result.exit_code, path.read_text()) == (1, '{"my": "work"}')
    assert name in result.stderr


def test_a_journal_takes_no_foreign_line_for_a_torn_one(tmp_path):
    (tmp_path / "verdicts.jsonl").write_text("my notes")
    with pytest.raises(InputError, match="not a result"):
        Journal(tmp_path / "verdicts.jsonl").read()


def test_an_input_of_the_same_run_is_refused(crg, album, tmp_path):
    preset = shutil.copy(RELEASED / "others" / "preset.json", tmp_path)
    assert "this run reads it" in crg("tune", *album.options, "--preset", preset, "--output", preset).stderr


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("eval/report.json", Format.REPORT),
        ("eval/report.md", Format.REPORT_MARKDOWN),
        ("others/preset.json", Format.PRESET),
        ("others/trace.json", Format.CHROME_TRACE),
        ("others/trace.html", Format.TRACE_PAGE),
        ("others/trace.csv", Format.TRACE_TABLE),
        ("others/trace.safetensors", Format.TRACE_TENSORS),
    ],
)
def test_a_file_of_release_0_1_is_known_as_its_own_format_alone(name, format):
    assert {x for x in Format if holds(RELEASED / name, x)} - {Format.SETTINGS} == {format}


def test_our_own_traces_and_plots_are_replaced(crg, photo, tmp_path):
    outputs = [x for kind in ("html", "csv", "safetensors") for x in ("--output", tmp_path / f"trace.{kind}")]
    points = [{"recall": 1, "chair_i_distinct": 2}]
    for _ in range(2):
        assert crg("inspect", photo, *outputs, *SHORT).exit_code == 0
        plot(
            {"curves": {"dropping": points, "cutting": points}, "settings": {"model": "a"}},
            tmp_path / "plot.png",
        )


def test_a_full_disk_gives_one_message_and_loses_nothing(crg, album, tmp_path):
    output = tmp_path / "out" / "answers.jsonl"
    arguments = ("generate", album.images, "--output", output, "--batch-size", 2, *SHORT)
    kept = []
    for size, more in [(1500, ()), (1000, ()), (2000, ("--features", tmp_path / "features"))]:
        with files_limited_to(size):
            result = crg(*arguments, *more)
        assert (result.exit_code, result.stderr.count("Error: Cannot write")) == (1, 1)
        assert sorted(path.name for path in output.parent.iterdir()) == [
            "answers.jsonl",
            "answers.jsonl.settings",
        ]
        kept.append(albums.read_lines(output))
    assert kept[0] == kept[1] == kept[2] != []
    assert not list((tmp_path / "features").iterdir())
    assert crg(*arguments).exit_code == 0
