"""What one model's heads say about invented words, as `crg calibrate` fits it on labelled photos."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from crg_kernels.errors import InputError
from crg_kernels.io.outputs import Format, write_file
from crg_kernels.io.records import Row
from crg_kernels.io.stored import read_stored
from crg_kernels.models.anatomy import Anatomy

FORMAT_VERSION = 1
UNCALIBRATED = (
    "This model has no threshold for doubtful words. Fit one on labelled photos with crg calibrate, "
    "and pass its file as the calibration."
)
_Float32 = Annotated[float, Field(gt=-3e38, lt=3e38)]
_Weights = Annotated[list[_Float32], Field(description="a list of finite numbers")]
_Threshold = Annotated[float, Field(ge=0, le=1, description="a number from 0 to 1")]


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
        thing = embeddings.cpu().float() @ self.thing[:-1] + self.thing[-1]
        doubt = shares.sqrt().flatten(1).cpu().float() @ self.doubt[:-1] + self.doubt[-1]
        return torch.stack([thing, doubt], 1).sigmoid()

    def save(self, path: Path) -> None:
        weights = {name: [float(f"{x:.5g}") for x in getattr(self, name)] for name in ("thing", "doubt")}
        fields = {"format_version": FORMAT_VERSION, "model": self.model, "threshold": self.threshold}
        write_file(Path(path), json.dumps(fields | weights, separators=(",", ":")) + "\n", Format.CALIBRATION)

    @classmethod
    def load(cls, path: str | Path) -> "Calibration":
        stored = Row(read_stored(Path(path), FORMAT_VERSION), str(path))
        thing = torch.tensor(stored.get("thing", kind=_Weights), dtype=torch.float32)
        doubt = torch.tensor(stored.get("doubt", kind=_Weights), dtype=torch.float32)
        return cls(stored.get("model"), thing, doubt, stored.get("threshold", kind=_Threshold))

    def fits(self, anatomy: Anatomy) -> bool:
        width = anatomy.model.get_input_embeddings().embedding_dim
        heads = len(anatomy.scored_layers) * anatomy.heads
        return self.thing.shape == (width + 1,) and self.doubt.shape == (heads + 1,)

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
