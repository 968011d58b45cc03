"""crg calibrate"""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from crg_kernels.cli.data import Images, Limit, Photos
from crg_kernels.cli.jobs import BATCH_SIZE, BatchSize, FeatureFolder, progress_bar
from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import Prompt, Session
from crg_kernels.cli.studies import Results, Skip
from crg_kernels.cli.terminal import AsJson, print_json, show
from crg_kernels.extras import require_extra
from crg_kernels.inputs.chat import DEFAULT_PROMPT
from crg_kernels.io.outputs import Format, require_writable

_SWAPPED = 50  # Captions that are also scored against another photo.


@with_options(Photos)
@with_options(Session)
def calibrate(
    session: Session,
    photos: Photos,
    images: Images,
    output: Annotated[
        Path, typer.Option(help="The results' folder. That of crg eval chair will do.", file_okay=False)
    ] = Path("crg-calibrate"),
    catch: Annotated[
        float, typer.Option(min=0.01, max=0.99, help="The share of invented objects to mark.")
    ] = 0.3,
    limit: Limit = None,
    skip: Skip = 0,
    prompt: Prompt = DEFAULT_PROMPT,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest caption.")] = 128,
    batch_size: BatchSize = BATCH_SIZE,
    features: FeatureFolder = None,
    as_json: AsJson = False,
) -> None:
    """Learn from labelled photos which of this model's words to mark as doubtful."""
    require_extra("eval", "sklearn", "matplotlib")
    chair = photos.benchmark("chair")
    from crg_kernels.evaluation.benchmarks.base import columns_of
    from crg_kernels.evaluation.calibrating import fitting, report
    from crg_kernels.evaluation.calibrating.evidence import Witness
    from crg_kernels.evaluation.methods import GREEDY, method_named
    from crg_kernels.evaluation.study import Study, sample

    study = Study(chair, sample(chair, photos.seed, skip, limit), images, prompt, max_new_tokens)
    results = Results(
        session, "chair", output, max_new_tokens, batch_size, features, report_name="calibration-report"
    )
    calibration_path, plot_path = output / "calibration.json", output / "calibration.png"
    require_writable(calibration_path, Format.CALIBRATION)
    require_writable(plot_path, Format.CALIBRATION_PLOT)
    methods = {GREEDY: method_named(GREEDY, session.config, photos.seed, list)}
    with results.opened(study, methods):
        records = results.run(study.requests, methods)
    if not results.team.leads:
        return
    items, captions = study.answered(records)
    requests = {request.id: request for request in study.requests}
    kept = [(item, requests[item.id]) for item in items]
    witness = Witness(session.chat, session.config, cast(Any, chair), features)
    own, other = list[Any](), list[Any]()
    with progress_bar("Scoring", len(kept)) as advance:
        for index, ((item, request), caption) in enumerate(zip(kept, captions, strict=True)):
            own += witness.rows(item, request, caption.text)
            other += witness.rows(item, kept[index - 1][1], caption.text) if index < _SWAPPED else []
            advance(1)
    words = columns_of(own)
    fit = fitting.Fit(words)
    fit.calibration(session.model, catch).save(calibration_path)
    found = {"images": len(kept), "failures": len(study.items) - len(kept)}
    found |= {"first_mentions": int(words["thing"].sum()), "invented": int(words["invented"].sum())}
    swap = fitting.swap_check(columns_of(own[: len(other)]), columns_of(other))
    figures = {
        "auroc": fit.aurocs(),
        "marks": fit.marks(catch),
        "swap": swap,
        "curves": fit.curves(study, items, captions),
    }
    whole = results.save(
        found | figures,
        photos.settings() | {"skip": skip, "prompt": prompt, "catch": catch},
        report.blocks,
    )
    report.plot(whole, plot_path)
    if as_json:
        print_json(whole)
    else:
        show([*report.blocks(whole), f"To use it, pass --calibration {calibration_path}."])
    results.report_failures()
