"""crg tune"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from crg_kernels.cli.data import Images, Limit, Photos
from crg_kernels.cli.jobs import BATCH_SIZE, BatchSize, FeatureFolder
from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import Prompt, Session
from crg_kernels.cli.studies import RandomControls, Results
from crg_kernels.cli.terminal import AsJson, as_json_text, print_json, show
from crg_kernels.config import PRESET_VERSION
from crg_kernels.errors import InputError
from crg_kernels.extras import require_extra
from crg_kernels.inputs.chat import DEFAULT_PROMPT
from crg_kernels.io.outputs import Format, is_stream, make_folder, require_writable, write_file
from crg_kernels.jobs.method import Method

_FEWEST_IMAGES = 8
_DEFAULT_OUTPUT = Path("crg-preset.json")


@with_options(Photos)
@with_options(Session)
def tune(
    session: Session,
    photos: Photos,
    images: Images,
    output: Annotated[
        Path, typer.Option(help="The preset to write. The answers go in a folder beside it.", dir_okay=False)
    ] = _DEFAULT_OUTPUT,
    trials: Annotated[int, typer.Option(min=1, help="The settings to try.")] = 20,
    limit: Limit = None,
    prompt: Prompt = DEFAULT_PROMPT,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest caption.")] = 128,
    random_heads: RandomControls = True,
    prefill_memory: Annotated[float, typer.Option(min=0, help="GB of prefills to keep between trials.")] = 2,
    batch_size: BatchSize = BATCH_SIZE,
    features: FeatureFolder = None,
    as_json: AsJson = False,
) -> None:
    """Search settings on half of the labelled photos, and keep the best if it wins on the other half."""
    require_extra("eval", "optuna")
    chair = photos.benchmark("chair")
    from crg_kernels.evaluation import tables, tuning
    from crg_kernels.evaluation.methods import GREEDY, method_named
    from crg_kernels.evaluation.study import Study, sample

    if len(items := sample(chair, photos.seed, limit=limit)) < _FEWEST_IMAGES:
        raise InputError(
            f"Tuning needs at least {_FEWEST_IMAGES} photos, and better hundreds, not {len(items)}."
        )
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    searched, judged = (Study(chair, half, images, prompt, max_new_tokens) for half in halves)
    make_folder(output.parent)
    require_writable(output, Format.PRESET, inputs=[Path(session.preset)] if session.preset else [])
    beside = _DEFAULT_OUTPUT if is_stream(output) else output
    folder = beside.with_name(f"{beside.stem}-tuning")
    results = Results(
        session,
        "chair",
        folder,
        max_new_tokens,
        batch_size,
        features or folder / "features",
        int(prefill_memory * 1e9),
    )
    methods = {
        GREEDY: method_named(GREEDY, session.config, photos.seed, list),
        "default": Method(session.config, photos.seed),
    }

    def measure(name: str, method: Method) -> dict[str, float]:
        return searched.metrics(results.run(searched.requests, {name: method}))

    with results.opened(judged, methods, more=searched.requests):
        shape = session.architecture.get_text_config(decoder=True)
        tried = tuning.search(
            session.config,
            shape.num_hidden_layers,
            shape.num_attention_heads,
            trials,
            photos.seed,
            measure(GREEDY, methods[GREEDY]),
            lambda config: measure(tuning.name_of(config), Method(config, photos.seed)),
        )
        best, name = tried[0][0], tuning.name_of(tried[0][0])
        found = results.compare(judged, methods | {name: Method(best, photos.seed)}, random_heads)
        if not results.team.leads:
            return
    detectable = found["methods"][name]["detectable"]["default"][tuning.METRIC]
    wins, verdict = tuning.verdict(found["methods"], name, detectable)
    chosen = best if wins else session.config
    preset = {
        "format_version": PRESET_VERSION,
        "settings": chosen.method,
        "model": session.model,
        "verdict": verdict,
    }
    write_file(output, as_json_text(preset, indent=1) + "\n", Format.PRESET)
    found |= {"trials": [{"name": tuning.name_of(x), "settings": x.method, "metrics": y} for x, y in tried]}
    found |= {"detectable": detectable, "kept_default": not wins, "verdict": verdict, "chosen": chosen.method}

    def blocks(report: Any) -> Iterator[Any]:
        yield f"Of {len(tried)} settings, {name} did best on {len(halves[0])} photos. The rest judge it."
        yield as_json_text(best.method)
        yield from tables.blocks(report)
        yield verdict

    report = results.save(found, photos.settings() | {"prompt": prompt}, blocks)
    if as_json:
        print_json(report)
    else:
        show([*blocks(report), f"To use the result, pass --preset {output}."], stderr=is_stream(output))
    results.report_failures()
