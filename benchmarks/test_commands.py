"""Whole runs of the `crg` command with its defaults, in seconds, from a fresh process to its exit."""

import json
import subprocess
import sys
import time

import pytest

from benchmarks import workload

MODEL = ["--model", workload.MODELS["256M"], "--method", "contrast"]
ONE_TILE = [*MODEL, "--one-tile"]
COMMANDS = {
    "help": ["--help"],
    "score 100": ["score", "pope", "100.answers.jsonl", "--labels", "100.jsonl"],
    "score 100,000": ["score", "pope", "100000.answers.jsonl", "--labels", "100000.jsonl"],
    "generate 1 token": ["generate", "0.png", *ONE_TILE, "--max-new-tokens", "1"],
    "generate": ["generate", "0.png", *ONE_TILE],
    "generate tiled": ["generate", "0.png", *MODEL],
    "generate nf4": ["generate", "0.png", *ONE_TILE, "--quantize", "nf4"],
    "generate marking doubts": ["generate", "0.png", *ONE_TILE, "--mark-doubtful"],
    "generate 8 photos": ["generate", ".", *ONE_TILE, "--output", "answers.jsonl"],
    "inspect": ["inspect", "0.png", *ONE_TILE],
}


@pytest.fixture
def folder(photos, tmp_path):
    for index, photo in enumerate(photos[:8]):
        photo.save(tmp_path / f"{index}.png")
    for count in (100, 100_000):
        questions = [
            {
                "question_id": i,
                "image": f"{i // 6}.jpg",
                "text": "Is there a cat?",
                "label": "yes" if i % 2 else "no",
            }
            for i in range(count)
        ]
        answers = [{"question_id": i, "text": "Yes" if i % 3 else "No"} for i in range(count)]
        for name, records in ((f"{count}.jsonl", questions), (f"{count}.answers.jsonl", answers)):
            (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return tmp_path


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command(compare, folder, name):
    def one_round(_):
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "crg_kernels", *COMMANDS[name]], cwd=folder, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return {"seconds": time.perf_counter() - start}

    compare(one_round, 1)
