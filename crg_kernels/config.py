"""The settings of Causal Route Gating."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

from crg_kernels.errors import InputError
from crg_kernels.io.stored import read_stored
from crg_kernels.ops import Backend

MAX_LOOKAHEAD = 64

# (model type, decoder layers, hidden size): the paper's range for that model.
PAPER_LAYERS = {
    ("llava", 32, 4096): (8, 18),  # LLaVA-1.5-7B
    ("qwen2_5_vl", 28, 3584): (9, 16),  # Qwen2.5-VL-7B
}
_CHOICES = {
    "scope": ("range", "layer"),
    "objective": ("token", "yes_no"),
    "backend": get_args(Backend),
    "decoder": ("auto", "fused", "general"),
}
_TRIGGERS = ("all", "first", "content")
PRESET_VERSION = 1
DEFAULT_CONTRAST, DEFAULT_EVIDENCE = 3.0, 0.75
_UNSET: Any = ...
# The settings of the paper's head gating, and its values. Giving any of them chooses that method.
_HEAD_GATING = {
    "max_heads": 11,
    "gamma": 0.5,
    "conflict_a": (0.5, 1.0),
    "conflict_b": (0.0, 0.5),
    "scope": "range",
    "objective": "token",
    "trigger": "all",
}
_METHOD = ("layers", "contrast", "evidence", *_HEAD_GATING)  # With the preset, these decide the answers.


@dataclass(frozen=True)
class CRGConfig:
    """Frozen, validated settings. docs/api.md explains each. Those not given come from the preset."""

    preset: Literal["paper"] | str | PathLike[str] | None = None  # A file gives way to the preset inside it.
    layers: tuple[int, int] | None = _UNSET  # 0-based, both ends included.
    max_heads: int = _UNSET  # k
    gamma: float = _UNSET
    conflict_a: tuple[float, float] | None = _UNSET  # (g_min, g_max) where Δvis > 0 > Δtxt
    conflict_b: tuple[float, float] | None = _UNSET  # (g_min, g_max) where Δvis < 0 < Δtxt
    scope: Literal["range", "layer"] = _UNSET
    objective: Literal["token", "yes_no"] = _UNSET
    trigger: Literal["all", "first", "content"] | Collection[str] = _UNSET
    backend: Backend = "auto"
    lookahead: Literal["auto"] | int = "auto"
    decoder: Literal["auto", "fused", "general"] = "auto"
    contrast: float = _UNSET  # The strength of route contrast, which runs instead of head gating unless 0.
    evidence: float = _UNSET  # The nats that a content word must owe to the visual routes, or be demoted.

    def __post_init__(self) -> None:
        if _is_file(self.preset):
            values = _read_preset(Path(str(self.preset))).method
        else:
            contrast = 0.0 if self.preset else DEFAULT_CONTRAST
            values = {"layers": None, "contrast": contrast, "evidence": DEFAULT_EVIDENCE, **_HEAD_GATING}
        given = {name: value for name in _METHOD if (value := getattr(self, name)) is not _UNSET}
        for name, value in (values | _choosing(given)).items():
            object.__setattr__(self, name, value)
        self._require("preset", self.preset in (None, "paper"), "None, 'paper' or a file from crg tune")
        for name in ("contrast", "evidence"):
            self._require(name, _within(getattr(self, name), Real, 0, 100), "a number from 0 to 100")
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {choices}")
        self._require("max_heads", _within(self.max_heads, Integral, 0, 2**31 - 1), "a whole number from 0")
        self._require("gamma", _within(self.gamma, Real, 0, 1e30) and self.gamma > 0, "a positive number")
        self._require(
            "lookahead",
            self.lookahead == "auto" or _within(self.lookahead, Integral, 0, MAX_LOOKAHEAD),
            f"'auto' or a whole number from 0 to {MAX_LOOKAHEAD}",
        )
        self._range("layers", Integral, int, math.inf, "(first, last) with 0 <= first <= last")
        for name in ("conflict_a", "conflict_b"):
            self._range(name, Real, float, 1, "(g_min, g_max) with 0 <= g_min <= g_max <= 1")
        if self.trigger not in _TRIGGERS:
            words: Any = self.trigger
            valid = isinstance(words, Collection) and not isinstance(words, str) and len(words) > 0
            valid = valid and all(isinstance(word, str) and word.strip() for word in words)
            self._require("trigger", valid, f"one of {_TRIGGERS}, or a list of words")
            object.__setattr__(self, "trigger", tuple(sorted({word.strip() for word in words})))
        if self.contrast:
            others = [name for name, value in _HEAD_GATING.items() if getattr(self, name) != value]
            if others := others + ["preset='paper'"] * bool(self.preset):
                raise InputError(f"contrast runs instead of head gating, so it cannot go with {others[0]}.")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise InputError(f"{name} must be {expected}, not {getattr(self, name)!r}.")

    def _range(self, name: str, kind: type, convert: type, most: float, expected: str) -> None:
        pair = getattr(self, name)
        if pair is not None:
            valid = isinstance(pair, tuple | list) and len(pair) == 2
            valid = valid and _within(pair[0], kind, 0, most) and _within(pair[1], kind, pair[0], most)
            self._require(name, valid, f"None or {expected}")
            object.__setattr__(self, name, tuple(map(convert, pair)))

    def replace(self, **settings: Any) -> "CRGConfig":
        """A copy with some settings changed."""
        names = [field.name for field in fields(self)]
        for unknown in settings.keys() - names:
            known = get_close_matches(unknown, names) or names
            raise InputError(f"There is no setting {unknown!r}. Did you mean {' or '.join(known)}?")
        if _is_file(settings.get("preset")):
            return CRGConfig(**self.machine | settings)
        return replace(self, **_choosing(settings))

    def as_paper(self) -> "CRGConfig":
        """These settings if they gate heads, and otherwise the paper's."""
        return CRGConfig("paper", **self.machine) if self.contrast else self

    @property
    def method(self) -> dict[str, Any]:
        """The settings that decide the answers, which a preset file holds."""
        return {name: getattr(self, name) for name in ("preset", *_METHOD)}

    @property
    def machine(self) -> dict[str, Any]:
        """The settings that decide only the speed."""
        return {"backend": self.backend, "decoder": self.decoder, "lookahead": self.lookahead}

    @property
    def intervenes(self) -> bool:
        return self.gates_heads or self.contrast > 0

    @property
    def gates_heads(self) -> bool:
        """Whether any text gate can differ from 1."""
        return not self.contrast and self.max_heads > 0 and (self.conflict_a or self.conflict_b) is not None

    @property
    def spares_answers(self) -> bool:
        """Whether a proposed Yes or No is left ungated."""
        return self.preset is None and self.objective != "yes_no"

    def layer_range(self, model_config: Any) -> range:
        """The decoder layers to gate in a model with this transformers config."""
        text = model_config.get_text_config(decoder=True)
        count = text.num_hidden_layers
        paper = PAPER_LAYERS.get((model_config.model_type, count, text.hidden_size))
        last_by_rule = count * 3 // 5
        by_rule = paper or (min(math.ceil(count / 4), last_by_rule), last_by_rule)
        first, last = self.layers or ((count // 2, count - 1) if self.contrast else by_rule)
        if last >= count:
            raise InputError(
                f"layers={self.layers} lies outside the model, whose decoder has {count} layers. "
                f"Choose a range within (0, {count - 1})."
            )
        return range(first, last + 1)


def _choosing(settings: dict[str, Any]) -> dict[str, Any]:
    gates_heads = settings.keys() & _HEAD_GATING or settings.get("preset") == "paper"
    return ({"contrast": 0.0} if gates_heads else {}) | settings


def _is_file(preset: object) -> bool:
    if isinstance(preset, str):
        return preset != "paper" and (preset.lower().endswith(".json") or Path(preset).is_file())
    return isinstance(preset, PathLike)


def _read_preset(path: Path) -> CRGConfig:
    settings = read_stored(path, PRESET_VERSION).get("settings")
    if not isinstance(settings, dict) or settings.get("preset") not in (None, "paper"):
        raise InputError(f"{path} is not a preset: it needs an object of settings, as crg tune writes it.")
    try:
        return CRGConfig().replace(**settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _within(value: Any, kind: type, least: float, most: float) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and least <= value <= most  # type: ignore[operator]
