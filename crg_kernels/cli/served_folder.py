"""The model folder that crg serve hands to transformers' server."""

import gc
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from crg_kernels.errors import UnsupportedError
from crg_kernels.hf.loading import Checkpoint, loading

_DATA_SUFFIXES = (".json", ".safetensors", ".txt", ".jinja", ".model")
_GENERATE_FILE = """import contextlib

from crg_kernels import custom_generate
from crg_kernels.jobs.selection import select_one

with contextlib.chdir({folder!r}):
    config = select_one({method!r}, {settings!r})
generate = custom_generate(
    method=config.method, backend=config.backend, decoder=config.decoder, lookahead=config.lookahead
)
"""


def make_served_folder(
    root: Path, checkpoint: Checkpoint, method: str | None, settings: dict[str, Any]
) -> str:
    """Returns its path within `root`, which is the name that requests give.

    The server must trust the folder's code, so the only code that it holds or names is ours.
    """
    source, name = _locate(checkpoint.name)
    folder = root / name
    (folder / "custom_generate").mkdir(parents=True)
    files = [file for file in source.iterdir() if file.suffix in _DATA_SUFFIXES]
    for file in files:
        if file.name.endswith("config.json") and _names_remote_code(file):
            raise UnsupportedError(
                f"{file} names remote code (auto_map), which the server would run. Remove it."
            )
    if checkpoint.quantize:  # The server's own option would quantise the vision tower too.
        _save_quantized(checkpoint, folder)
        files = [file for file in files if file.name != CONFIG_NAME and ".safetensors" not in file.suffixes]
    for file in files:
        (folder / file.name).symlink_to(file.resolve())
    code = _GENERATE_FILE.format(folder=str(Path.cwd()), method=method, settings=settings)
    (folder / "custom_generate" / "generate.py").write_text(code, encoding="utf-8")
    return name


def _save_quantized(checkpoint: Checkpoint, folder: Path) -> None:
    """Only the weights and their config, so that the checkpoint's own generation config is the one served."""
    model = checkpoint.load_model()
    model.generation_config = GenerationConfig()  # Saving refuses some that load.
    model.save_pretrained(folder)
    (folder / GENERATION_CONFIG_NAME).unlink()
    del model
    gc.collect()  # The server loads its own copy.
    torch.cuda.empty_cache()


def _locate(model: str) -> tuple[Path, str]:
    """The folder with the model's files, and the name under which it is served."""
    folder = Path(model).resolve()
    if folder.is_dir():
        return folder, folder.name
    with loading(model):
        snapshot = snapshot_download(model, allow_patterns=[f"*{suffix}" for suffix in _DATA_SUFFIXES])
    return Path(snapshot), model


def _names_remote_code(file: Path) -> bool:
    with loading(str(file)):
        return "auto_map" in repr(json.loads(file.read_bytes()))
