"""From the methods and settings that a user names to a labelled config for each method."""

import json
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from crg_kernels.config import CRGConfig
from crg_kernels.errors import InputError
from crg_kernels.methods import VCD, Method, RandomHeads, RouteContrast, RouteGating, Ungated
from crg_kernels.methods.gating import HeadGating
from crg_kernels.methods.names import PLUS_VCD, describe, with_vcd

Choice = str | Method | CRGConfig | None  # None is the method that the settings select, under its own name.
BY_SETTINGS, GREEDY = "crg", "greedy"
PAPER_VARIANTS: dict[str, dict[str, Any]] = {
    "paper": {},
    "paper-a": {"conflict_b": None},
    "paper-b": {"conflict_a": None},
    "paper-layer": {"scope": "layer"},
    "paper-first": {"trigger": "first"},
    "paper-content": {"trigger": "content"},
    "paper-objects": {},  # Its trigger is the benchmark's words for objects.
}
SPEED_SETTINGS = {"backend", "decoder", "lookahead"}
_SELECTING_SETTINGS = {"preset", *RouteContrast.setting_names(), *RouteGating.setting_names()}


def select(
    choices: Iterable[Choice] | Mapping[str, Choice],
    settings: Mapping[str, Any],
    seed: int = 0,
    object_names: Callable[[], list[str]] | None = None,
) -> dict[str, CRGConfig]:
    """Each setting goes to every method that has it, and one that none has is an error."""
    labelled = choices.items() if isinstance(choices, Mapping) else [(None, choice) for choice in choices]
    configs: dict[str, CRGConfig] = {}
    unused = set(settings) - SPEED_SETTINGS
    speed = {name: value for name, value in settings.items() if name in SPEED_SETTINGS}
    for label, choice in labelled:
        if choice in (None, BY_SETTINGS) and len(labelled) == 1:
            config = CRGConfig(**settings)
            used = {name for name in settings if name == "preset" or _has(config.method, name)}
        else:
            config, used = _configured(choice, settings, seed, object_names)
        is_label = isinstance(choice, str) and ":" not in choice
        label = label or (str(choice) if is_label else config.method.name)
        config = config.replace(**speed)
        if configs.setdefault(label, config) != config:
            raise InputError(f"Two different methods are called {label!r}. Give one of them another name.")
        unused -= used
    if unused:
        raise InputError(f"The setting {min(unused)!r} does not apply to {' or '.join(configs)}.")
    return configs


def select_one(choice: Choice, settings: Mapping[str, Any]) -> CRGConfig:
    (config,) = select([choice], settings).values()
    return config


def _configured(
    choice: Choice, settings: Mapping[str, Any], seed: int, object_names: Callable[[], list[str]] | None
) -> tuple[CRGConfig, set[str]]:
    """The choice with those of the settings that it has, and their names."""
    name = choice.removesuffix(PLUS_VCD) if isinstance(choice, str) else None
    fixed = dict(PAPER_VARIANTS.get(name or "", {}))
    if name == "paper-objects":
        if object_names is None:
            raise InputError("paper-objects needs a benchmark's objects. Name the words with --word instead.")
        fixed["trigger"] = object_names()
    used = set()
    if choice is None or name == BY_SETTINGS:
        used = settings.keys() & _SELECTING_SETTINGS
        config = CRGConfig(**{setting: settings[setting] for setting in used})
    else:
        config = choice if isinstance(choice, CRGConfig) else _named(name or choice)
        if settings.get("preset") and isinstance(config.method, type(CRGConfig(settings["preset"]).method)):
            config, used = config.replace(preset=settings["preset"]), {"preset"}
    method: Any = config.method
    if name in PAPER_VARIANTS:
        method = method.replace(spare_yes_no=False)
    if name and name != choice:
        method = with_vcd(type(method))(**method.settings)
    if name and isinstance(method, VCD | RandomHeads):
        method = method.replace(seed=seed)
    own = {x: value for x, value in settings.items() if _has(method, x) and fixed.get(x, value) == value}
    return config.with_method(method.replace(**own | fixed)), used | own.keys()


def _named(name: Any) -> CRGConfig:
    if not isinstance(name, str):
        return CRGConfig(method=name)
    if name.lower().endswith(".json"):
        return CRGConfig(preset=name)
    if ":" in name:  # A user's module, and whatever it imports from beside it.
        folder = str(Path(name.rpartition(":")[0]).resolve().parent)
        if folder not in sys.path:
            sys.path.append(folder)
    aliases = {GREEDY: Ungated.name} | dict.fromkeys(PAPER_VARIANTS, RouteGating.name)
    return CRGConfig(method=aliases.get(name, name))


def _has(method: Method, setting: str) -> bool:
    """Every method inherits `layers`, but they mean nothing to one that acts in none."""
    if setting == "layers":
        return any(map(method.overrides, ("gates", "gates_at", "attend")))
    return setting in method.setting_names()


def random_heads_like(method: Any) -> RandomHeads:
    """With the method's layers and gate values. The paper's values stand in where it has none."""
    if not isinstance(method, HeadGating):
        return RandomHeads(layers=method.layers)
    shared = {name: getattr(method, name) for name in HeadGating.setting_names()}
    return RandomHeads(**shared).replace(spare_yes_no=method.spares_answers)


def description(method: Method) -> dict[str, Any]:
    """What `describe` says of it, as it reads back from JSON."""
    return json.loads(json.dumps(describe(method), default=repr))


def title(label: str, method: Method) -> str:
    """A label with its method and any settings other than the defaults, as in paper (gating, gamma=0.7)."""
    notes = [] if label in (method.name, GREEDY) else [method.name]
    for field in fields(method):
        if (value := getattr(method, field.name)) != field.default:
            notes.append(f"{field.name}={reprlib.repr(value)}")
    return f"{label} ({', '.join(notes)})" if notes else label
