"""crg generate"""

from pathlib import Path
from typing import Annotated, Any

import typer

from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import (
    BatchSize,
    CalibrationFile,
    FeatureFolder,
    Prompt,
    Session,
    grounding_option,
)
from crg_kernels.cli.terminal import AsJson
from crg_kernels.defaults import BATCH_SIZE, DEFAULT_PROMPT
from crg_kernels.errors import InputError


@with_options(Session)
def generate(
    session: Session,
    images: Annotated[
        list[Path],
        typer.Argument(help="Photos, folders of them, or JSON Lines files of requests.", metavar="INPUT..."),
    ],
    prompt: Prompt = DEFAULT_PROMPT,
    compare: Annotated[bool, typer.Option("--compare", help="Show the stock answer beside it.")] = False,
    together: Annotated[bool, typer.Option("--together", help="Put all the images in one prompt.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    output: Annotated[
        Path | None, typer.Option(help="Write JSON Lines here. Run it again to resume.", dir_okay=False)
    ] = None,
    batch_size: BatchSize = BATCH_SIZE,
    features: FeatureFolder = None,
    mark: Annotated[bool, grounding_option("Put (?) after each doubtful word.", "--mark-doubtful")] = False,
    drop: Annotated[bool, grounding_option("Leave out the sentences with one.", "--drop-doubtful")] = False,
    calibration: CalibrationFile = None,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt about each image, with greedy decoding under a method."""
    from crg_kernels.cli.answers import answer_batch, answer_photos
    from crg_kernels.explain.calibration import Calibration
    from crg_kernels.jobs.answering import Doubtful
    from crg_kernels.jobs.requests import is_batch

    if mark + drop + compare > 1:
        raise InputError("Choose one of --mark-doubtful, --drop-doubtful and --compare.")
    doubtful: Doubtful = "mark" if mark else "drop" if drop else None
    fitted = calibration and Calibration.load(calibration)
    shared: dict[str, Any] = {"max_new_tokens": max_new_tokens, "doubtful": doubtful, "calibration": fitted}
    if not (output or any(map(is_batch, images))):
        answer_photos(session, images, prompt, compare=compare, together=together, as_json=as_json, **shared)
    elif compare or together:
        raise InputError("--compare and --together are for photos named one by one, with no --output.")
    else:
        answer_batch(
            session,
            images,
            prompt,
            output,
            scores=as_json,
            batch_size=batch_size,
            features=features,
            **shared,
        )
