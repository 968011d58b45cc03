"""Output in which file names and a model's words stay text."""

import errno
import json
import re
import warnings
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from crg_kernels.errors import CRGError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]

# Controls other than tab and newline, direction overrides, and bytes of a file name that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def as_json_text(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN, so what is undefined becomes null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def print_json(value: Any) -> None:
    typer.echo(as_json_text(value))


def show(blocks: Iterable[str | tuple[list[str], list[list[str]]]], stderr: bool = False) -> None:
    """Print sentences, and tables given as (header, rows)."""
    out = console(stderr=stderr)
    for block in blocks:
        if isinstance(block, str):
            out.print(printable(block))
            continue
        (first, *figures), rows = map(printable, block[0]), block[1]
        columns = [
            Column(first, overflow="fold"),
            *(Column(x, justify="right", overflow="fold") for x in figures),
        ]
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*map(printable, row))
        out.print(table)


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
            except OSError as error:  # From stdout, a temporary file or a download.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                typer.echo(
                    f"Error: Cannot write {printable(error.filename or 'the output')}: {error.strerror}.",
                    err=True,
                )
                raise typer.Exit(1) from error

    return run
