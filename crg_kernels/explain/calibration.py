"""What one model's heads say about invented words, as `crg calibrate` fits it on labelled photos."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crg_kernels.decoders.anatomy import Anatomy
from crg_kernels.errors import InputError
from crg_kernels.inputs.stored import read_stored, write_atomically

FORMAT_VERSION = 1
UNCALIBRATED = (
    "This model has no threshold for doubtful words. Fit one on labelled photos with crg calibrate, "
    "and pass its file as the calibration."
)


@dataclass(frozen=True)
class Calibration:
    """Two logistic regressions on the square roots of the heads' shares in a word's grounding."""

    model: str
    weights: Tensor  # [2, layer, head]: whether the word names an object, and whether such a one is invented.
    biases: Tensor  # [2]
    threshold: float  # From this product of the two chances up, a word is doubtful.

    def chances(self, shares: Tensor) -> Tensor:
        """[token, 2] from [token, layer, head]."""
        return (shares.cpu().float().sqrt().flatten(1) @ self.weights.flatten(1).T + self.biases).sigmoid()

    def save(self, path: Path) -> None:
        rounded = {
            name: getattr(self, name).double().round(decimals=3).tolist() for name in ("biases", "weights")
        }
        fields = {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "threshold": self.threshold,
            **rounded,
        }
        write_atomically(path, json.dumps(fields, separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: str | Path) -> "Calibration":
        fields = read_stored(Path(path), FORMAT_VERSION)
        try:
            weights, biases = (
                torch.tensor(fields[name], dtype=torch.float32) for name in ("weights", "biases")
            )
            found = cls(str(fields["model"]), weights, biases, float(fields["threshold"]))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a file from crg calibrate ({error!r}).") from error
        finite = weights.isfinite().all() and biases.isfinite().all()
        if not (finite and weights.shape[:1] == biases.shape == (2,) and 0 <= found.threshold <= 1):
            raise InputError(
                f"{path} needs two sets of finite weights and biases, and a threshold from 0 to 1."
            )
        return found

    @classmethod
    def of(cls, model: Any, given: "Calibration | str | Path | None" = None) -> "Calibration | None":
        """The one given, or else the one that we ship for this checkpoint, if any."""
        anatomy = Anatomy(model)
        shape = (2, len(anatomy.scored_layers), anatomy.heads)
        if given is not None:
            found = given if isinstance(given, Calibration) else cls.load(given)
            if found.weights.shape != shape:
                raise InputError(
                    f"The calibration was fitted for {found.model}, whose heads are not this model's."
                )
            return found
        # A hub id, a folder, or a snapshot in the hub's cache, which joins the id's parts with dashes.
        name = re.split("/|--", re.sub(r"/snapshots/\w+$", "", Path(anatomy.model.name_or_path).as_posix()))[
            -1
        ]
        shipped = Path(__file__).with_name("calibrations") / f"{name}.json"
        return found if shipped.is_file() and (found := cls.load(shipped)).weights.shape == shape else None
