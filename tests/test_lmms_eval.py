"""lmms-eval itself, on a task of local files."""

import json
import os
import subprocess
import sys

import pytest
from PIL import Image

import crg_kernels as crg
from tests import albums, checkpoint, tiny

pytest.importorskip("lmms_eval", reason="make test installs it")
TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: %s}}
test_split: test
output_type: generate_until
doc_to_visual: !function utils.visuals
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 8, temperature: 0, until: ["</s>"]}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


def test_its_answers_are_the_references(checkpoint_folder, album, tmp_path):
    model, processor, rows = tiny.model(), checkpoint.processor(), []
    for number, question in enumerate(["a dog?", "the red cat?", "of?"]):
        path = album.images / f"{number}.png"
        inputs = processor(Image.open(path), f"USER: <image>{question} ASSISTANT:", return_tensors="pt")
        ids = crg.reference.generate(model, inputs, crg.CRGConfig("paper", layers=(1, 3)), 8)
        answer = processor.decode(ids[0, -8:], skip_special_tokens=True).strip()
        rows.append({"path": str(path), "question": question, "answer": answer})
    (tmp_path / "local.yaml").write_text(TASK % albums.write_lines(tmp_path / "rows.jsonl", rows))
    (tmp_path / "utils.py").write_text(
        "from PIL import Image\nvisuals = lambda row: [Image.open(row['path'])]"
    )
    settings = f"pretrained={checkpoint_folder},preset=paper,layers=1:3"
    options = ["--model", "crg", "--model_args", settings, "--tasks", "local", "--include_path", tmp_path]
    options += ["--batch_size", "2", "--device", "cpu", "--output_path", tmp_path / "out"]
    offline = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    done = subprocess.run(
        [sys.executable, "-m", "lmms_eval", *options],
        env=os.environ | offline,
        capture_output=True,
        text=True,
    )
    assert (found := list(tmp_path.glob("out/**/*results.json"))), done.stdout + done.stderr
    assert json.loads(found[0].read_text())["results"]["local"]["exact_match,none"] == 1
