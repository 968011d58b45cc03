"""Searching settings on one split of the photos, and judging the best on the other."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from crg_kernels.config import PRESET_VERSION, CRGConfig
from crg_kernels.defaults import BATCH_SIZE, DEFAULT_PRESET, DEFAULT_PROMPT
from crg_kernels.errors import InputError
from crg_kernels.evaluation import tables
from crg_kernels.evaluation.benchmarks import open_benchmark
from crg_kernels.evaluation.benchmarks.base import Metrics
from crg_kernels.evaluation.results import ANSWERS, Results
from crg_kernels.evaluation.study import Study, failures_of, sample
from crg_kernels.evaluation.tables import Report
from crg_kernels.extras import require_extra
from crg_kernels.io.outputs import Format, is_stream, make_folder, require_writable, write_file
from crg_kernels.io.text import as_json_text
from crg_kernels.jobs.resumable import ResumableJob
from crg_kernels.jobs.selection import GREEDY, Choice, description, select_one

METRIC = "chair_i_distinct"
_FEWEST_IMAGES = 8
_RECALL_LOSS, _REPETITION_GAIN = 2.0, 1.0  # The most that a setting may cost against greedy, in points.
# A trial's label is a digest of these, with its own settings in their place. Stored answers rely on it.
_LABELLED_SETTINGS = {
    "preset": None,
    "layers": None,
    "contrast": 0.0,
    "evidence": 0.75,
    "max_heads": 11,
    "gamma": 0.5,
    "conflict_a": (0.5, 1.0),
    "conflict_b": (0.0, 0.5),
    "scope": "range",
    "objective": "token",
    "trigger": "all",
}


def tune(
    model: Any,
    processor: Any,
    images: str | Path,
    *,
    method: Choice = None,
    settings: Mapping[str, Any] | None = None,
    output: str | Path = DEFAULT_PRESET,
    trials: int = 20,
    limit: int | None = None,
    prompt: str = DEFAULT_PROMPT,
    max_new_tokens: int = 128,
    random_heads: bool = True,
    prefill_memory: float = 2,
    one_tile: bool = False,
    batch_size: int = BATCH_SIZE,
    features: str | Path | None = None,
    **sources: Any,
) -> Report:
    """Search on half of the labelled photos, and keep the best in the preset `output` if it wins on the rest.

    `method` and `settings` give the default that it must beat. The answers go to a folder beside the preset.
    """
    require_extra("eval", "optuna", "scipy")
    output, settings, chair = Path(output), settings or {}, open_benchmark("chair", **sources)
    default = select_one(method, settings)
    if "code" in description(default.method):
        raise InputError(f"A preset cannot hold {default.method}, so tuning cannot start from it.")
    if len(items := sample(chair, limit=limit)) < _FEWEST_IMAGES:
        raise InputError(
            f"Tuning needs at least {_FEWEST_IMAGES} photos, and better hundreds, not {len(items)}."
        )
    half = len(items) // 2
    searched = Study("chair", chair, items[:half], Path(images), prompt, max_new_tokens)
    judged = Study("chair", chair, items[half:], Path(images), prompt, max_new_tokens)
    make_folder(output.parent)
    presets = [Path(x) for x in (settings.get("preset"), method) if isinstance(x, str | Path)]
    require_writable(output, Format.PRESET, inputs=presets)
    beside = DEFAULT_PRESET if is_stream(output) else output
    folder = beside.with_name(f"{beside.stem}-tuning")
    job = ResumableJob(
        model, processor, folder / ANSWERS, one_tile, batch_size, features or folder / "features"
    )
    job.spare_bytes = int(prefill_memory * 1e9)
    results, failures = Results(job, judged), dict[str, str]()
    configs = {GREEDY: default.with_method("none"), "default": default}

    def measure(label: str, config: CRGConfig) -> Metrics:
        records = job.run(searched.requests, {label: config})
        failures.update(failures_of(records))
        return searched.metrics(records)

    with results.opened(configs, more=searched.requests):
        tried = _search(default, model.config, trials, chair.sources.seed, measure)
        best = tried[0]["name"]
        configs[best] = default.with_method(CRGConfig(**tried[0]["settings"]).method)
        if not (found := results.compare(configs, random_heads)):
            return found
    detectable = found["methods"][best]["detectable"]["default"][METRIC]
    wins, said = verdict(found["methods"], best, detectable)
    chosen = description(configs[best if wins else "default"].method)
    found |= {"trials": tried, "detectable": detectable, "kept_default": not wins, "verdict": said}
    found |= {"chosen": chosen, "failures": found["failures"] | failures}
    report = results.save(found, {"prompt": prompt}, blocks)
    preset = {"format_version": PRESET_VERSION, "settings": chosen, "model": report["settings"]["model"]}
    write_file(output, as_json_text(preset | {"verdict": said}, indent=1) + "\n", Format.PRESET)
    return report


def blocks(report: Report) -> Iterator[tables.Grid | str]:
    best = report["methods"][report["trials"][0]["name"]]["title"]
    yield f"Of {len(report['trials'])} settings, {best} did best on half of the photos. The rest judge it."
    yield from tables.blocks(report)
    yield report["verdict"]


def _search(
    default: CRGConfig,
    model_config: Any,
    trials: int,
    seed: int,
    measure: Callable[[str, CRGConfig], Metrics],
) -> list[dict[str, Any]]:
    """The trials, best first. A seed always gives the same ones, so a search can resume."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=max(trials // 3, 1))
    study, shape = optuna.create_study(sampler=sampler), model_config.get_text_config(decoder=True)
    greedy = measure(GREEDY, default.with_method("none"))
    tried: dict[str, dict[str, Any]] = {}

    def loss(metrics: Metrics) -> float:
        return 1e3 if math.isnan(metrics[METRIC]) else metrics[METRIC] + 10 * harm(metrics, greedy)

    for _ in range(trials):
        trial = study.ask()
        settings = _suggest(trial, shape.num_hidden_layers, shape.num_attention_heads)
        label = "trial " + hashlib.sha256(repr(_LABELLED_SETTINGS | settings).encode()).hexdigest()[:8]
        method = CRGConfig(**settings).method
        metrics = measure(label, default.with_method(method))
        tried[label] = {"name": label, "settings": description(method), "metrics": metrics}
        study.tell(trial, loss(metrics))
    return sorted(tried.values(), key=lambda trial: loss(trial["metrics"]))


def _suggest(trial: Any, layers: int, heads: int) -> dict[str, Any]:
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
