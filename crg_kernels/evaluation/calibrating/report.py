"""A calibration's report, as tables and as a plot."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from crg_kernels.evaluation.tables import Grid, label, number
from crg_kernels.io.outputs import Format, write_file

_TABLES = {
    "auroc": "AUROC for an invented first mention",
    "marks": "At the threshold",
    "swap": "Grounding of real objects",
}


def blocks(report: Mapping[str, Any]) -> Iterator[Grid | str]:
    yield (
        f"{report['settings']['model']}: {report['invented']} of {report['first_mentions']} first mentions "
        f"are invented, in {report['images']} captions. Figures are in percent, cross-validated by photo, "
        "with 95% intervals."
    )
    if "curves" not in report:
        yield "There are no labels, so an object counts as invented if the model doubted it when asked."
    for key in (key for key in _TABLES if key in report):
        rows = [
            [name, number(x["value"]), f"({number(x['low'])}, {number(x['high'])})"]
            for name, x in report[key].items()
        ]
        yield Grid([_TABLES[key], "", ""], rows)
    if "curves" not in report:
        return
    points = report["curves"]["dropping"]
    yield Grid(
        ["Dropping sentences: --catch", *map(label, list(points[0])[1:])],
        [[str(point["caught"]), *map(number, list(point.values())[1:])] for point in points],
    )


def plot(report: Mapping[str, Any], path: Path) -> None:
    figure = Figure((4.8, 3.4), layout="constrained")  # Format.CALIBRATION_PLOT knows it by this size.
    axes = figure.subplots()
    for name, title, style in (
        ("dropping", "Dropping doubtful sentences", "o-"),
        ("cutting", "Cutting captions short", "s--"),
    ):
        points = report["curves"][name]
        axes.plot([x["recall"] for x in points], [x["chair_i_distinct"] for x in points], style, label=title)
    axes.set(xlabel="Recall, %", ylabel="CHAIRi over distinct mentions, %", ylim=(0, None))
    axes.set_title(Path(report["settings"]["model"]).name, parse_math=False)
    axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    write_file(path, image.getvalue(), Format.CALIBRATION_PLOT)
