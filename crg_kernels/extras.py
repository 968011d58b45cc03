"""Optional packages, which are asked for only by the code that uses them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module

from crg_kernels.errors import InputError

_unused: ContextVar[tuple[str, ...]] = ContextVar("crg_unused_packages", default=())


def require_extra(extra: str, *modules: str) -> None:
    """Import the modules, or say which of our extras brings them."""
    for module in modules:
        try:
            _import_without_unused(module)
        except ImportError as error:
            raise InputError(
                f"This needs {module} ({error}). Install crg_kernels with its [{extra}] extra."
            ) from error


@contextmanager
def extras_without(*packages: str) -> Iterator[None]:
    """Within the block, `require_extra` imports its modules as if these packages were not installed.

    Those modules then lack the support for good, so this is for a command, whose process is its own.
    """
    token = _unused.set(packages)
    try:
        yield
    finally:
        _unused.reset(token)


def _import_without_unused(module: str) -> None:
    hidden = [package for package in _unused.get() if package not in sys.modules]
    for package in hidden:
        sys.modules[package] = None  # type: ignore[assignment]  # Importing it now raises ImportError.
    try:
        import_module(module)
    finally:
        for package in hidden:
            del sys.modules[package]
