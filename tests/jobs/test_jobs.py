"""crg generate over many requests."""

import json
import subprocess
import sys
import time

import pytest

from crg_kernels.jobs.journal import Journal
from tests import albums

SHORT = ("--max-new-tokens", 8, "--preset", "paper")


def texts(records):
    return sorted((record["id"], record.get("text")) for record in records)


def test_a_batch_gives_the_answers_of_one_by_one_and_records_a_bad_image(crg, album, tmp_path):
    (album.images / "3.png").write_bytes(b"not a photo")
    asked = [(f"{n // 2}.png", "the dog" + " of the cat" * n) for n in range(8)]
    requests = albums.write_lines(
        album.images / "requests.jsonl", [{"image": x, "prompt": y} for x, y in asked]
    )
    result = crg(
        "generate", requests, "--output", tmp_path / "out.jsonl", "--batch-size", 4, "--json", *SHORT
    )
    assert result.exit_code == 1
    assert "2 failed" in result.stderr
    records = sorted(albums.read_lines(tmp_path / "out.jsonl"), key=lambda record: record["id"])
    assert all("3.png" in record["error"] for record in records[6:])
    for (image, prompt), record in zip(asked[:6], records[:6], strict=True):
        alone = json.loads(crg("generate", album.images / image, "--prompt", prompt, "--json", *SHORT).stdout)
        assert record["text"] == alone["text"].strip()
        assert record["grounding"] == pytest.approx(alone["grounding"], abs=1e-4)


def test_resuming_drops_a_torn_line_and_refuses_other_settings(crg, album, tmp_path):
    output = tmp_path / "out.jsonl"
    arguments = ("generate", album.images, "--output", output, *SHORT)
    crg(*arguments)
    whole = albums.read_lines(output)
    assert texts(map(json.loads, crg(*arguments[:2], *SHORT).stdout.splitlines())) == texts(whole)
    output.write_bytes(torn := output.read_bytes()[:700])
    assert "gamma was 0.5 and is now 0.7" in crg(*arguments, "--gamma", 0.7).stderr
    assert "another prompt" in crg(*arguments, "--prompt", "the cat").stderr
    with Journal(output).owned():
        assert "Another run" in crg(*arguments).stderr
    assert output.read_bytes() == torn
    crg(*arguments)
    assert texts(albums.read_lines(output)) == texts(whole)


def test_a_file_that_is_not_ours_is_left_alone(crg, album):
    before = album.labels.read_bytes()
    assert "cannot be resumed" in crg("generate", album.images, "--output", album.labels).stderr
    assert album.labels.read_bytes() == before


def test_two_processes_finish_a_killed_run_with_nothing_lost_or_doubled(crg, checkpoint_folder, tmp_path):
    album, output = albums.save(tmp_path / "album", 60), tmp_path / "out" / "answers.jsonl"
    options = ("chair", *album.options, *SHORT, "--batch-size", 1, "--no-random-heads", "--json")
    command = ["-m", "crg_kernels", "eval", *options, "--model", checkpoint_folder, "--device", "cpu"]
    command = [*map(str, command), "--output", str(output.parent)]
    with subprocess.Popen([sys.executable, *command]) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        process.kill()
    first = Journal(output).read()
    assert 0 < len(first) < 120
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    report = subprocess.run([*launch, *command], capture_output=True, text=True, timeout=300, check=False)
    assert "Process 1" in report.stderr
    assert albums.read_lines(output)[: len(first)] == first
    alone = crg("eval", *options, "--output", tmp_path / "alone")
    assert texts(albums.read_lines(output)) == texts(albums.read_lines(tmp_path / "alone" / "answers.jsonl"))
    assert json.loads(report.stdout)["methods"] == json.loads(alone.stdout)["methods"]
