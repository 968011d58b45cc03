"""crg serve"""

import contextlib
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import Session
from crg_kernels.errors import InputError
from crg_kernels.extras import require_extra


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

    from transformers.cli.transformers import app

    from crg_kernels.cli.served_folder import make_served_folder

    # The server loads the model itself, perhaps in another process, and takes `generate` from its folder.
    with tempfile.TemporaryDirectory() as root:
        name = make_served_folder(Path(root), checkpoint, session.only_method(), session.settings)
        typer.echo(f"Serving {name!r} with the method {config.method} at http://{host}:{port}/v1", err=True)
        options = {"host": host, "port": port, "device": checkpoint.device, "dtype": checkpoint.dtype}
        flags = [f"--{key}={value}" for key, value in options.items()]
        with contextlib.chdir(root):
            app(["serve", name, "--trust-remote-code", *flags])
