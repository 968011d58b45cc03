"""What is imported, and what importing us registers. Each test needs an interpreter of its own."""

import json
import subprocess
import sys
from importlib import import_module
from typing import get_args

import pytest
import typer

import crg_kernels
from crg_kernels.cli import app
from tests.albums import write_lines

SLOW = {"torch", "transformers", "triton", "scipy", "sklearn", "pandas", "matplotlib", "huggingface_hub"}
COMMANDS = typer.main.get_command(app).commands
RUN_COMMANDS = """
import json, sys
from typer.testing import CliRunner
from crg_kernels.cli import app

for arguments in json.loads(sys.argv[1]):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
print(*sys.modules)
"""
USE_THE_ATTENTION = """
import sys
import crg_kernels
import torch
from transformers import LlamaConfig, LlamaModel

assert "crg_kernels.hf.attention" not in sys.modules
config = LlamaConfig(vocab_size=8, hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
model, ids, mask = LlamaModel(config), torch.tensor([[0, 3, 4]]), torch.tensor([[0, 1, 1]])
expected = model(ids, mask).last_hidden_state
model.set_attn_implementation("crg")
assert torch.equal(model(ids, mask).last_hidden_state, expected)
print(type(sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["crg"]).__name__)
"""


def python(program, *arguments):
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def imported_by(*command_lines):
    return set(python(RUN_COMMANDS, json.dumps(command_lines, default=str)))


def test_help_imports_nothing_slow():
    imported = imported_by(["--help"], *([name, "--help"] for name in COMMANDS))
    assert not imported & {*SLOW, "numpy", "PIL"}


def test_scoring_yes_and_no_imports_nothing_slow(tmp_path):
    row = {"question_id": 1, "image": "a.jpg", "text": "Is there a dog?", "label": "yes"}
    labels = write_lines(tmp_path / "labels.json", [row])
    answers = write_lines(
        tmp_path / "answers.json", [{"question_id": 1, "answer": "Yes", "method": "gating"}]
    )
    imported = imported_by(["score", "pope", answers, "--labels", labels, "--method", "crg"])
    assert not imported & {*SLOW, "nltk", "spacy"}


def test_scoring_descriptions_imports_only_the_language_tools(tmp_path):
    pytest.importorskip("spacy").blank("en").to_disk(tmp_path / "vectors")
    (tmp_path / "relation.json").write_text(json.dumps({"dog": [], "cat": []}))
    (tmp_path / "safe_words.txt").write_text("sign\n")
    row = {"id": 1, "type": "generative", "truth": ["dog"], "hallu": ["cat"], "response": "A cat."}
    both = write_lines(tmp_path / "both.json", [row])
    options = ["--labels", both, "--vectors", tmp_path / "vectors", "--tagger", "bundled"]
    imported = imported_by(["score", "amber", both, *options])
    assert {"nltk", "spacy"} <= imported
    assert not imported & SLOW


@pytest.mark.parametrize("first", ["", "import transformers.modeling_utils"], ids=["before", "after"])
def test_importing_us_registers_the_attention_before_or_after_transformers(first):
    assert python(first + USE_THE_ATTENTION) == ["RouteAttention"]


@pytest.mark.parametrize("name", ["crg_kernels", "crg_kernels.jobs", "crg_kernels.evaluation"])
def test_every_public_name_resolves(name):
    package = import_module(name)
    assert package.__all__
    assert all(hasattr(package, public) for public in package.__all__)


def test_the_command_offers_every_backend(crg):
    assert "|".join(get_args(crg_kernels.ops.Backend)) in crg("generate", "--help", model=None).stdout
