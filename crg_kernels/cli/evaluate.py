"""crg eval"""

from pathlib import Path
from typing import Annotated

import typer

from crg_kernels.cli.data import BenchmarkName, Data, Images, Limit
from crg_kernels.cli.jobs import BATCH_SIZE, BatchSize, FeatureFolder
from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import Session
from crg_kernels.cli.studies import RandomControls, Results, Skip
from crg_kernels.cli.terminal import AsJson, print_json, show

_PILOT_BYTES = 2**29  # For the prefills on which the random heads are matched.


@with_options(Data)
@with_options(Session)
def evaluate(
    session: Session,
    data: Data,
    name: BenchmarkName,
    images: Images,
    output: Annotated[
        Path | None, typer.Option(help="The results' folder. Default: crg-BENCHMARK.", file_okay=False)
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(help="What to run beside greedy, such as crg, paper, vcd, pai or crg+vcd. Repeatable."),
    ] = None,
    random_heads: RandomControls = True,
    limit: Limit = None,
    skip: Skip = 0,
    prompt: Annotated[
        str | None, typer.Option(help="Another prompt. {} stands for the benchmark's own.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest description. Default: 512.")
    ] = None,
    batch_size: BatchSize = BATCH_SIZE,
    features: FeatureFolder = None,
    as_json: AsJson = False,
) -> None:
    """Measure whether a method helps this model on this data. Run it again to resume."""
    output = output or Path(f"crg-{name}")
    benchmark = data.benchmark(name, verdicts=output / "verdicts.jsonl")
    from crg_kernels.evaluation import tables
    from crg_kernels.evaluation.methods import GREEDY, method_named
    from crg_kernels.evaluation.study import Study, sample

    items = sample(benchmark, data.seed, skip, limit)
    # The default leaves Yes and No alone, so questions also get the paper's treatment.
    asks = any(item.question for item in items) and not session.config.preset
    names = [GREEDY, *(method or ["crg", *(["paper"] if asks else [])])]
    methods = {x: method_named(x, session.config, data.seed, benchmark.object_names) for x in names}
    study = Study(benchmark, items, images, prompt, max_new_tokens)
    results = Results(
        session,
        name,
        output,
        max_new_tokens or benchmark.max_new_tokens,
        batch_size,
        features,
        _PILOT_BYTES * random_heads,
    )
    with results.opened(study, methods):
        if not (found := results.compare(study, methods, random_heads)):
            return
        report = results.save(found, data.settings() | {"skip": skip, "prompt": prompt}, tables.blocks)
    if as_json:
        print_json(report)
    else:
        show([*tables.blocks(report), f"The answers and this report are in {output}."])
    results.report_failures()
