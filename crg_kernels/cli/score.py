"""crg score"""

from pathlib import Path
from typing import Annotated, Any

import typer

from crg_kernels.cli.data import BenchmarkName, Data
from crg_kernels.cli.options import with_options
from crg_kernels.cli.terminal import AsJson, print_json, show

FORMAT_VERSION = 1


@with_options(Data)
def score(
    data: Data,
    name: BenchmarkName,
    answers: Annotated[Path, typer.Argument(help="A file of answers, or MME's folder of them.")],
    method: Annotated[str | None, typer.Option(help="Whose answers, in a file from crg eval.")] = None,
    subset: Annotated[
        bool, typer.Option("--subset", help="Allow items with no answer, and POPE answers with no label.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score answers that any tool made. No model is loaded."""
    if name == "mme" and not data.labels:  # Its answer files hold the labels.
        data.labels = [answers]
    benchmark = data.scorer(name)
    items, found = benchmark.match(answers, method, subset)
    metrics = benchmark.metrics(benchmark.tally(items, found))
    if as_json:
        parts: dict[str, Any] = {}
        for key in [key for key in metrics if "/" in key]:
            part, metric = key.rsplit("/", 1)
            parts.setdefault(part, {})[metric] = metrics.pop(key)
        about = {"format_version": FORMAT_VERSION, "benchmark": name, "items": len(items)}
        print_json(about | metrics | {"parts": parts, "notes": benchmark.notes()})
        return
    from crg_kernels.evaluation.tables import Grid, label, number

    rows = [[label(metric), number(value)] for metric, value in metrics.items() if number(value) != "-"]
    show([Grid([name, f"{len(items)} items"], rows), *benchmark.notes()])
