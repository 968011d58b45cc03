"""A trace as one HTML page that needs nothing else."""

import base64
import hashlib
import io
import json
import zlib
from importlib import resources
from string import Template
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from crg_kernels.explain.page.places import place

if TYPE_CHECKING:
    from crg_kernels.explain.trace import Trace

_PLAIN_FIELDS = (
    *("prompt", "layers", "gated_layers", "box"),
    *("probabilities", "replaced", "taken_back", "before", "after", "actions"),
)
_FLOAT_MAPS = ("visual", "text", "attention", "proposal_visual", "proposal_text", "gates", "visual_gates")
_BASES = {
    "questions": "The model was asked about each thing that the answer names, and doubted the marked ones.",
    "calibration": "The marks come from a calibration, which scores how the model's heads came to each word.",
    None: "Nothing was checked here.",
}


def render(trace: "Trace") -> str:
    byte_maps, places = {"conflicts": trace.conflicts}, None
    if trace.sources is not None:
        positive = trace.sources.clamp(min=0)
        byte_maps["sources"] = (
            (255 * positive / positive.amax((1, 2), keepdim=True).clamp(min=1e-30)).round().byte()
        )
        places = [place(sources, trace.box) for sources in trace.sources]
    origin = f"method: {trace.method}" if trace.method else "a supplied answer"
    photo = io.BytesIO()
    trace.photo.save(photo, "JPEG", quality=88)
    data = {
        **{name: getattr(trace, name) for name in _PLAIN_FIELDS},
        "about": " · ".join(filter(None, (trace.name, trace.model, origin))),
        "heads": trace.visual.shape[2],
        "grounding": trace.reading.grounding,
        "pieces": trace.reading.pieces,
        "is_supplied": trace.method is None,
        "basis": _BASES[trace.reading.basis],
        "marks": [
            {"text": x.text, "steps": list(range(*x.tokens))} for x in trace.reading.words if x.doubtful
        ],
        "places": places,
        "grid": None if trace.sources is None else trace.sources.shape[1:],
        "photo": "data:image/jpeg;base64," + _base64(photo.getvalue()),
        "floats": {name: _packed(_upper_bytes(getattr(trace, name))) for name in _FLOAT_MAPS},
        "bytes": {name: _packed(array) for name, array in byte_maps.items()},
    }
    files = resources.files(__name__)
    page, style, script = ((files / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    return Template(page).substitute(
        style=style,
        script=script,
        digest=_base64(hashlib.sha256(script.encode()).digest()),
        data=json.dumps(data).replace("<", "\\u003c"),  # So that no text can end its element.
    )


def _upper_bytes(numbers: Tensor) -> Tensor:
    """[3, number]. They hold over four digits, and compress best when like bytes lie together."""
    return numbers.float().flatten()[:, None].view(torch.uint8)[:, 1:].T


def _packed(array: Tensor) -> str:
    return _base64(zlib.compress(array.contiguous().numpy().tobytes()))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
