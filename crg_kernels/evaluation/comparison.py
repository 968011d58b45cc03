"""Comparing methods on a benchmark."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from crg_kernels.defaults import BATCH_SIZE
from crg_kernels.errors import InputError
from crg_kernels.evaluation import tables
from crg_kernels.evaluation.benchmarks import open_benchmark
from crg_kernels.evaluation.results import ANSWERS, Results
from crg_kernels.evaluation.study import Study, sample
from crg_kernels.evaluation.tables import Report
from crg_kernels.extras import require_extra
from crg_kernels.jobs.resumable import ResumableJob
from crg_kernels.jobs.selection import GREEDY, Choice, select

_PILOT_BYTES = 2**29  # For the prefills on which the random heads are matched.


def evaluate(
    model: Any,
    processor: Any,
    benchmark: str,
    images: str | Path,
    *,
    methods: Sequence[Choice] | Mapping[str, Choice] = (),
    settings: Mapping[str, Any] | None = None,
    output: str | Path | None = None,
    random_heads: bool = True,
    limit: int | None = None,
    skip: int = 0,
    prompt: str | None = None,
    max_new_tokens: int | None = None,
    one_tile: bool = False,
    batch_size: int = BATCH_SIZE,
    features: str | Path | None = None,
    **sources: Any,
) -> Report:
    """Run the methods beside greedy decoding and their controls, and return the report.

    The answers and the report go to the folder `output`, from which a second call resumes. `sources` name
    the benchmark's files, as in labels="labels.jsonl". Of several processes, only the first gets a report.
    """
    require_extra("eval", "scipy")
    folder = Path(output or f"crg-{benchmark}")
    data = open_benchmark(benchmark, verdicts=folder / "verdicts.jsonl", drawings=folder, **sources)
    random_heads = random_heads and data.has_controls
    study = Study(benchmark, data, sample(data, skip, limit), Path(images), prompt, max_new_tokens)
    settings, seed = settings or {}, data.sources.seed
    configs = select(methods or [None], settings, seed, data.object_names)
    # The default leaves Yes and No alone, so questions also get the paper's treatment.
    if not methods and any(item.question for item in study.items):
        (config,) = configs.values()
        if not config.preset:
            configs = select([config, "paper"], settings, seed)
    greedy = next(iter(configs.values())).with_method("none")
    configs = {GREEDY: greedy} | configs
    if configs[GREEDY].method != greedy.method:
        raise InputError(f"The label {GREEDY!r} is kept for the baseline. Give the method another.")
    job = ResumableJob(model, processor, folder / ANSWERS, one_tile, batch_size, features)
    job.spare_bytes = _PILOT_BYTES if random_heads else 0
    results = Results(job, study)
    with results.opened(configs):
        found = results.compare(configs, random_heads)
        return found and results.save(found, {"skip": skip, "prompt": prompt}, tables.blocks)
