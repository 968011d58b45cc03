"""Where a gated token's time goes."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from statistics import median
from typing import Any

from crg_kernels.config import CRGConfig
from crg_kernels.decoding.plan import Plan
from crg_kernels.errors import InputError
from crg_kernels.meter import Meter
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.arithmetic import needs_widening
from crg_kernels.models.vocabulary import Vocabulary
from crg_kernels.ops import kernels
from crg_kernels.profiling import machine, timing
from crg_kernels.runtime.engine import engine_of

FORMAT_VERSION = 1
PHASES = ("probe", "gradient", "effects", "gates", "gated forward", "questions", "other")


def weight_bytes(model: Any) -> int:
    """What one sweep reads: the decoder's layers and the head."""
    anatomy = Anatomy(model)
    return sum(x.nbytes for module in (*anatomy.layers, anatomy.head) for x in module.parameters())


def count_sweeps(meter: Meter, model: Any, config: CRGConfig) -> float:
    """Reads of the weights, with a pass that starts or stops at the first gated layer as its share of one."""
    anatomy = Anatomy(model)
    share = anatomy.share_from(config.method.layers_in(anatomy)[0])
    return meter.counts["whole_sweeps"] + share * meter.counts["upper_sweeps"]


def profile(
    model: Any,
    inputs: Mapping[str, Any],
    config: CRGConfig,
    *,
    max_new_tokens: int = 64,
    repeats: int = 3,
    processor: Any = None,
    progress: Callable[[list[str]], Iterable[str]] = iter,
) -> tuple[dict[str, Any], Meter]:
    """Medians of greedy decoding by each method in turn, and the phases of one more gated run."""
    device, methods = model.device, timing.runners(model, config, processor)
    runs: dict[str, list[timing.Timing]] = {name: [] for name in methods}
    peaks: dict[str, int | None] = {}
    for name in progress([*methods] * (repeats + 1)):
        run = partial(methods[name], inputs, max_new_tokens)
        if name in peaks:
            runs[name].append(run())
        else:  # The first run also warms up.
            peaks[name] = machine.peak_memory(run, device)
    if any(run.per_token is None for timings in runs.values() for run in timings):
        raise InputError(
            "The answer is one token long, so there is no time per token. Ask for a longer answer."
        )
    table: dict[str, dict[str, Any]] = {
        name: {
            "ms_per_token": 1e3 * median(run.per_token or 0 for run in timings),
            "first_token_ms": 1e3 * median(run.first_token for run in timings),
            "peak_memory_mb": peak / 1e6 if (peak := peaks[name]) else None,
            "tokens": timings[0].tokens,
        }
        for name, timings in runs.items()
    }
    for _ in range(2):  # The first captures the passes that time the effects apart.
        with Meter(device).recording() as meter:
            methods["gated"](inputs, max_new_tokens)
    positions, sweeps = table["gated"]["tokens"], count_sweeps(meter, model, config)
    engine, anatomy = engine_of(model), Anatomy(model)
    fused = engine.choose(anatomy, Plan(anatomy, config, Vocabulary(model, processor)).spec) is not None
    return {
        "format_version": FORMAT_VERSION,
        "model": model.name_or_path,
        "method": config.method.name,
        "settings": config.method.settings,
        "dtype": str(model.dtype).removeprefix("torch."),
        "prefill_in_fp32": needs_widening(model),
        "machine": machine.describe(device),
        "backend": kernels(config.backend, device, model.dtype).name,
        "decoder": "fused" if fused else f"general: {engine.reason}",
        "layers": list(config.method.layers_in(anatomy)),
        "prompt_tokens": inputs["input_ids"].shape[1],
        "methods": table,
        "phases_ms_per_token": {name: 1e3 * meter.seconds[name] / positions for name in PHASES},
        "sweeps_per_token": sweeps / positions,
        "share_changed": meter.counts["changed"] / meter.counts["tokens"],
        "weights_gb_per_s": weight_bytes(model) * sweeps / positions / table["gated"]["ms_per_token"] / 1e6,
        "ceiling_gb_per_s": machine.memory_bandwidth(device) / 1e9,
    }, meter


def chrome_trace(meter: Meter) -> dict[str, Any]:
    """The meter's phases, for chrome://tracing or Perfetto."""
    origin = min(start for _, start, _ in meter.spans)
    events = [
        {
            "name": name,
            "ph": "X",
            "pid": 0,
            "tid": 0,
            "ts": 1e6 * (start - origin),
            "dur": 1e6 * (end - start),
        }
        for name, start, end in meter.spans
    ]
    return {"traceEvents": events, "otherData": {"format_version": FORMAT_VERSION}}
