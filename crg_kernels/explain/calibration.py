"""What one model's heads say about invented words, as `crg calibrate` fits it on labelled photos."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crg_kernels.errors import InputError
from crg_kernels.io.outputs import Format, write_file
from crg_kernels.io.stored import read_stored
from crg_kernels.models.anatomy import Anatomy

FORMAT_VERSION = 1
UNCALIBRATED = (
    "This model has no threshold for doubtful words. Fit one on labelled photos with crg calibrate, "
    "and pass its file as the calibration."
)


def risk(thing: Any, doubt: Any) -> Any:
    """Abstract words are as ungrounded as invented objects. The square keeps most of them unmarked."""
    return thing**2 * doubt


@torch.no_grad()
def embedded(model: Any, tokens: Sequence[int]) -> Tensor:
    return model.get_input_embeddings()(torch.tensor(tokens, device=model.device)).float().cpu()


@dataclass(frozen=True)
class Calibration:
    """Two logistic scores. Each vector of weights ends with its bias."""

    model: str
    thing: Tensor  # On the embedding of a word's first token: whether such a word names something visible.
    doubt: Tensor  # On the square roots of the heads' shares in its grounding: whether an object is invented.
    threshold: float  # From this `risk` up, a word is doubtful.

    def chances(self, embeddings: Tensor, shares: Tensor) -> Tensor:
        """[token, 2] from [token, hidden] and [token, layer, head]."""
        pairs = ((embeddings, self.thing), (shares.sqrt().flatten(1), self.doubt))
        return torch.stack([x.cpu().float() @ w[:-1] + w[-1] for x, w in pairs], 1).sigmoid()

    def save(self, path: Path) -> None:
        weights = {name: [float(f"{x:.5g}") for x in getattr(self, name)] for name in ("thing", "doubt")}
        fields = {"format_version": FORMAT_VERSION, "model": self.model, "threshold": self.threshold}
        write_file(Path(path), json.dumps(fields | weights, separators=(",", ":")) + "\n", Format.CALIBRATION)

    @classmethod
    def load(cls, path: str | Path) -> "Calibration":
        fields = read_stored(Path(path), FORMAT_VERSION)
        try:
            thing, doubt = (torch.tensor(fields[name], dtype=torch.float32) for name in ("thing", "doubt"))
            found = cls(str(fields["model"]), thing, doubt, float(fields["threshold"]))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a file from crg calibrate ({error!r}).") from error
        if not (thing.isfinite().all() and doubt.isfinite().all() and 0 <= found.threshold <= 1):
            raise InputError(f"{path} needs finite weights, and a threshold from 0 to 1.")
        return found

    def fits(self, anatomy: Anatomy) -> bool:
        sizes = anatomy.model.get_input_embeddings().embedding_dim, len(anatomy.scored_layers) * anatomy.heads
        return [self.thing.shape, self.doubt.shape] == [(size + 1,) for size in sizes]

    @classmethod
    def of(cls, model: Any, given: "Calibration | str | Path | None" = None) -> "Calibration | None":
        """The one given, or else the one that we ship for this checkpoint, if any."""
        anatomy = Anatomy(model)
        if given is not None:
            found = given if isinstance(given, Calibration) else cls.load(given)
            if not found.fits(anatomy):
                raise InputError(
                    f"The calibration was fitted for {found.model}, whose heads are not this model's."
                )
            return found
        shipped = cls.shipped(anatomy.model.name_or_path)
        return shipped if shipped and shipped.fits(anatomy) else None

    @classmethod
    def shipped(cls, model: str) -> "Calibration | None":
        """`model` is a hub id, a folder, or a snapshot in the hub's cache, which joins an id with dashes."""
        repository = re.sub(r"/snapshots/\w+$", "", Path(model).as_posix())
        name = re.split("/|--", repository)[-1]
        path = Path(__file__).with_name("calibrations") / f"{name}.json"
        return cls.load(path) if path.is_file() else None
