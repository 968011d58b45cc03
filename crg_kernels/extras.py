"""Optional packages, which are asked for only by the code that uses them."""

from importlib import import_module

from crg_kernels.errors import InputError


def require_extra(extra: str, *modules: str) -> None:
    """Import the modules, or say which of our extras brings them."""
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            raise InputError(
                f"This needs {module} ({error}). Install crg_kernels with its [{extra}] extra."
            ) from error
