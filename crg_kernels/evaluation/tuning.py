"""Searching settings on one split of the photos, and judging the best on the other."""

import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import optuna

from crg_kernels.config import CRGConfig
from crg_kernels.evaluation.benchmarks.base import Metrics

METRIC = "chair_i_distinct"
_RECALL_LOSS, _REPETITION_GAIN = 2.0, 1.0  # The most that a setting may cost against greedy, in points.


def search(
    default: CRGConfig,
    layers: int,
    heads: int,
    trials: int,
    seed: int,
    greedy: Metrics,
    measure: Callable[[CRGConfig], Metrics],
) -> list[tuple[CRGConfig, Metrics]]:
    """The settings tried, best first. A seed always gives the same ones, so a search can resume."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=max(trials // 3, 1))
    )
    tried: dict[CRGConfig, Metrics] = {}

    def loss(metrics: Metrics) -> float:
        return 1e3 if math.isnan(metrics[METRIC]) else metrics[METRIC] + 10 * harm(metrics, greedy)

    for _ in range(trials):
        trial = study.ask()
        config = CRGConfig(**default.machine | _suggest(trial, layers, heads))
        tried[config] = measure(config)
        study.tell(trial, loss(tried[config]))
    return sorted(tried.items(), key=lambda pair: loss(pair[1]))


def _suggest(trial: optuna.Trial, layers: int, heads: int) -> dict[str, Any]:
    first = int(layers * trial.suggest_float("first", 0.125, 0.75, step=0.125))
    if trial.suggest_categorical("method", ["contrast", "heads"]) == "contrast":
        return {
            "contrast": trial.suggest_float("contrast", 0.5, 5, step=0.5),
            "evidence": trial.suggest_float("evidence", 0.25, 2, step=0.25),
            "layers": (first, layers - 1),
        }
    last = first + int((layers - 1 - first) * trial.suggest_float("span", 0.25, 1, step=0.25))
    off = trial.suggest_categorical("off", ["", "conflict_a", "conflict_b"])
    return ({off: None} if off else {}) | {
        "layers": (first, last),
        "max_heads": math.ceil(heads * trial.suggest_float("max_heads", 0.25, 4, log=True)),
        "gamma": round(trial.suggest_float("gamma", 0.3, 1, step=0.1), 1),
        "trigger": trial.suggest_categorical("trigger", ["all", "content"]),
    }


def harm(metrics: Metrics, greedy: Metrics) -> float:
    """By how many points recall and repetition pass their limits."""
    excess = (
        greedy["recall"] - metrics["recall"] - _RECALL_LOSS,
        metrics["repetition"] - greedy["repetition"] - _REPETITION_GAIN,
    )
    return sum(points for points in excess if points > 0)


def name_of(config: CRGConfig) -> str:
    return "trial " + hashlib.sha256(repr(config.method).encode()).hexdigest()[:8]


def verdict(methods: Mapping[str, Any], best: str, detectable: float) -> tuple[bool, str]:
    """Whether the best trial replaces the default, judged on the photos that the search did not see."""
    if not detectable > 0:
        return False, "The smallest effect cannot be estimated from so few photos, so the default is kept."
    own, default, greedy = (methods[name]["metrics"] for name in (best, "default", "greedy"))
    gain = default[METRIC] - own[METRIC]
    said = (
        f"On these photos, the smallest effect on CHAIRi over distinct mentions that can be detected is "
        f"{detectable:.1f} points. The best trial gains {gain:.1f} over the default"
    )
    if not gain > detectable:
        return False, f"{said}, so the default is kept."
    if harm(own, greedy):
        return False, f"{said}, but loses too much recall or repeats itself, so the default is kept."
    return True, f"{said}, so it is chosen."
