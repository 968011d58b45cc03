"""crg serve"""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from huggingface_hub import snapshot_download

from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import Session
from crg_kernels.errors import InputError, UnsupportedError
from crg_kernels.extras import require_extra
from crg_kernels.hf.loading import loading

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


@with_options(Session)
def serve(
    session: Session,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
) -> None:
    """Run transformers' OpenAI-compatible server on the gated model."""
    require_extra("serve", "fastapi", "uvicorn", "openai", "requests")
    if session.one_tile:
        raise InputError(
            "The server prepares images with the checkpoint's own settings. Leave out --one-tile."
        )
    config, checkpoint = session.config(), session.checkpoint
    checkpoint.check([config])
    code = _GENERATE_FILE.format(
        folder=str(Path.cwd()), method=session.only_method(), settings=session.settings
    )
    source, name = Path(session.model).resolve(), session.model
    if source.is_dir():
        name = source.name
    else:
        with loading(name):
            source = Path(snapshot_download(name, allow_patterns=[f"*{suffix}" for suffix in _DATA_SUFFIXES]))

    from transformers.cli.transformers import app

    # The server loads the model itself, perhaps in another process, and takes `generate` from its folder.
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        _link_gated_folder(source, Path(name), code)
        typer.echo(f"Serving {name!r} with the method {config.method} at http://{host}:{port}/v1", err=True)
        options = {"host": host, "port": port, "device": checkpoint.device, "dtype": checkpoint.dtype}
        app(["serve", name, "--trust-remote-code", *(f"--{key}={value}" for key, value in options.items())])


def _link_gated_folder(source: Path, folder: Path, code: str) -> None:
    """The server must trust the folder's code, so the only code that it holds or names is ours."""
    (folder / "custom_generate").mkdir(parents=True)
    for file in source.iterdir():
        if file.name.endswith("config.json") and _names_remote_code(file):
            raise UnsupportedError(
                f"{file} names remote code (auto_map), which the server would run. Remove it."
            )
        if file.suffix in _DATA_SUFFIXES:
            (folder / file.name).symlink_to(file.resolve())
    (folder / "custom_generate" / "generate.py").write_text(code, encoding="utf-8")


def _names_remote_code(file: Path) -> bool:
    with loading(str(file)):
        return "auto_map" in repr(json.loads(file.read_bytes()))
