"""The methods that `crg eval` knows by name. A new one is a subclass of `Method`, and a line here."""

from collections.abc import Callable
from typing import Any

from crg_kernels.config import CRGConfig
from crg_kernels.errors import InputError
from crg_kernels.evaluation.methods.pai import Pai
from crg_kernels.evaluation.methods.vcd import Vcd
from crg_kernels.jobs.method import Method

GREEDY = "greedy"
_PAPER_VARIANTS: dict[str, dict[str, Any]] = {
    "paper": {},
    "paper-a": {"conflict_b": None},
    "paper-b": {"conflict_a": None},
    "paper-layer": {"scope": "layer"},
    "paper-first": {"trigger": "first"},
    "paper-content": {"trigger": "content"},
    "paper-objects": {},
}
_UNGATED: dict[str, tuple[type[Method], dict[str, Any]]] = {
    GREEDY: (Method, {}),
    "vcd": (Vcd, {}),
    "pai": (Pai, {"decoder": "general"}),  # The kernels cannot change attention scores.
}
NAMES = ("crg", *_PAPER_VARIANTS, *_UNGATED)


def method_named(name: str, config: CRGConfig, seed: int, objects: Callable[[], list[str]]) -> Method:
    """`config` is that of "crg". `objects` gives the benchmark's words for objects."""
    if name in _UNGATED:
        kind, settings = _UNGATED[name]
        return kind(CRGConfig(**config.machine).replace(max_heads=0, **settings), seed)
    base = name.removesuffix("+vcd")
    if base in _PAPER_VARIANTS:
        words = {"trigger": objects()} if base == "paper-objects" else {}
        config = config.as_paper().replace(preset="paper", **_PAPER_VARIANTS[base], **words)
    elif base.endswith(".json"):
        config = config.replace(preset=base)
    elif base != "crg":
        raise InputError(
            f"There is no method {name!r}. Choose from {', '.join(NAMES)} or a preset's .json file. "
            "A gating method may end in +vcd."
        )
    return (Method if base == name else Vcd)(config, seed)
