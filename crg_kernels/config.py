"""The settings of Causal Route Gating."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal, get_args

from crg_kernels.errors import InputError
from crg_kernels.ops import Backend

MAX_LOOKAHEAD = 64

# (model type, decoder layers, hidden size): the paper's range for that model.
PAPER_LAYERS = {
    ("llava", 32, 4096): (8, 18),  # LLaVA-1.5-7B
    ("qwen2_5_vl", 28, 3584): (9, 16),  # Qwen2.5-VL-7B
}
_CHOICES = {
    "preset": (None, "paper"),
    "scope": ("range", "layer"),
    "objective": ("token", "yes_no"),
    "backend": get_args(Backend),
    "decoder": ("auto", "fused", "general"),
}
_TRIGGERS = ("all", "first", "content")


@dataclass(frozen=True)
class CRGConfig:
    """Frozen, validated settings. docs/api.md explains each."""

    preset: Literal["paper"] | None = None
    layers: tuple[int, int] | None = None  # 0-based, both ends included.
    max_heads: int = 11  # k
    gamma: float = 0.5
    conflict_a: tuple[float, float] | None = (0.5, 1.0)  # (g_min, g_max) where Δvis > 0 > Δtxt
    conflict_b: tuple[float, float] | None = (0.0, 0.5)  # (g_min, g_max) where Δvis < 0 < Δtxt
    scope: Literal["range", "layer"] = "range"
    objective: Literal["token", "yes_no"] = "token"
    trigger: Literal["all", "first", "content"] | Collection[str] = "all"
    backend: Backend = "auto"
    lookahead: Literal["auto"] | int = "auto"
    decoder: Literal["auto", "fused", "general"] = "auto"

    def __post_init__(self) -> None:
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
        return replace(self, **settings)

    @property
    def gates_heads(self) -> bool:
        """Whether any gate can differ from 1."""
        return self.max_heads > 0 and (self.conflict_a or self.conflict_b) is not None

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
        first, last = self.layers or paper or (min(math.ceil(count / 4), last_by_rule), last_by_rule)
        if last >= count:
            raise InputError(
                f"layers={self.layers} lies outside the model, whose decoder has {count} layers. "
                f"Choose a range within (0, {count - 1})."
            )
        return range(first, last + 1)


def _within(value: Any, kind: type, least: float, most: float) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and least <= value <= most  # type: ignore[operator]
