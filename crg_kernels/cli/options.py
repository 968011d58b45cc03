"""Groups of options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

Command = Callable[..., None]


def option_in(panel: str) -> Callable[..., Any]:
    """What makes the options of one panel of --help, from their help and any names."""
    return lambda help, *names, **more: typer.Option(*names, help=help, rich_help_panel=panel, **more)


def with_options(group: type) -> Callable[[Command], Command]:
    """Give a command a dataclass's fields as options, whose values its first argument then gets."""
    shared = inspect.signature(group).parameters

    def decorate(command: Command) -> Command:
        first, *own = inspect.signature(command).parameters.values()

        @wraps(command)
        def run(**options: Any) -> None:
            values = group(**{name: options.pop(name) for name in shared})
            command(**{first.name: values}, **options)

        parameters = [*own, *shared.values()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
