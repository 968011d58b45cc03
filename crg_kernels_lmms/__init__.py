"""The plug-in for lmms-eval, which imports this on every start. It is apart so that nothing else loads."""

from typing import Any


def __getattr__(name: str) -> Any:
    """MANIFEST is made on demand, because importing lmms-eval's models asks this module for it."""
    if name != "MANIFEST":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest("crg", simple_class_path="crg_kernels_lmms.model.GatedModel")
