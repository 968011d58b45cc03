"""The options that score an answer's words, and mark or drop the doubtful ones."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from crg_kernels.cli.session import Session
from crg_kernels.errors import InputError
from crg_kernels.explain.calibration import UNCALIBRATED, Calibration
from crg_kernels.explain.scores import words
from crg_kernels.jobs.answers import Describe
from crg_kernels.jobs.identity import digest

CalibrationFile = Annotated[
    Path | None, typer.Option(help="A file from crg calibrate.", rich_help_panel="Grounding")
]


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel="Grounding")


@dataclass
class Doubts:
    mark_doubtful: Annotated[bool, _flag("--mark-doubtful", "Put (?) after each doubtful word.")] = False
    drop_doubtful: Annotated[bool, _flag("--drop-doubtful", "Leave out the sentences that hold one.")] = False
    calibration: CalibrationFile = None

    def __post_init__(self) -> None:
        if self.mark_doubtful and self.drop_doubtful:
            raise InputError("Choose one of --mark-doubtful and --drop-doubtful.")
        self.edits = self.mark_doubtful or self.drop_doubtful
        self._given = self.calibration and Calibration.load(self.calibration)

    def settings(self, model: str, scores: bool) -> dict[str, Any]:
        """What decides a record's scores and edits."""
        used = (self._given or Calibration.shipped(model)) if scores else None
        return {
            "scores": scores,
            "mark_doubtful": self.mark_doubtful,
            "drop_doubtful": self.drop_doubtful,
            "calibration": self._given and [self._given.threshold, float(self._given.doubt[-1])],
            "calibration_digest": used and digest([used.threshold, used.thing.tolist(), used.doubt.tolist()]),
        }

    def describer(self, session: Session) -> Describe:
        calibration = Calibration.of(session.network, self._given)
        if self.edits and calibration is None:
            raise InputError(UNCALIBRATED)

        def describe(output: Any, row: int) -> dict[str, Any]:
            reading = words(session.network, session.processor, output, row, calibration=calibration)
            if not self.edits:
                return reading.scores()
            edited = reading.marked() if self.mark_doubtful else reading.without_doubts()
            return {"text": edited, "whole_text": reading.text} | reading.scores()

        return describe
