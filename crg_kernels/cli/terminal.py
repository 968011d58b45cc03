"""Output in which file names and a model's words stay text."""

import json
import re
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from rich.console import Console

from crg_kernels.errors import CRGError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]

# Controls other than tab and newline, direction overrides, and bytes of a file name that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value))


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Show our errors and all warnings as one line each, with no traceback."""

    @wraps(command)
    def run(**options: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: typer.echo(
                f"Warning: {printable(message)}", err=True
            )
            try:
                command(**options)
            except CRGError as error:
                typer.echo(f"Error: {printable(error)}", err=True)
                raise typer.Exit(1) from error

    return run
