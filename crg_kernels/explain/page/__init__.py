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

if TYPE_CHECKING:
    from crg_kernels.explain.trace import Trace

_PLAIN_FIELDS = ("prompt", "layers", "replaced", "before", "after", "actions", "box")


def render(trace: "Trace") -> str:
    shares = {"attention": trace.attention}
    if trace.sources is not None:
        positive = trace.sources.clamp(min=0)
        shares["sources"] = positive / positive.amax((1, 2), keepdim=True).clamp(min=1e-30)
    arrays = {name: (255 * share).round().clamp(0, 255).byte() for name, share in shares.items()}
    arrays |= {name: getattr(trace, name).bfloat16() for name in ("visual", "text", "gates", "visual_gates")}
    arrays["conflicts"] = trace.conflicts
    origin = f"method: {trace.method}" if trace.method else "a supplied answer"
    photo = io.BytesIO()
    trace.photo.save(photo, "JPEG", quality=88)
    data = {
        **{name: getattr(trace, name) for name in _PLAIN_FIELDS},
        "about": " · ".join(filter(None, (trace.name, trace.model, origin))),
        "heads": trace.visual.shape[2],
        "grounding": trace.reading.grounding,
        "pieces": trace.reading.pieces,
        "calibrated": trace.reading.calibrated,
        "doubtful": [step for word in trace.reading.words if word.doubtful for step in range(*word.tokens)],
        "grid": None if trace.sources is None else trace.sources.shape[1:],
        "photo": "data:image/jpeg;base64," + _base64(photo.getvalue()),
        "arrays": {name: _packed(array) for name, array in arrays.items()},
    }
    files = resources.files(__name__)
    page, style, script = ((files / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    return Template(page).substitute(
        style=style,
        script=script,
        digest=_base64(hashlib.sha256(script.encode()).digest()),
        data=json.dumps(data).replace("<", "\\u003c"),  # So that no text can end its element.
    )


def _packed(array: Tensor) -> str:
    return _base64(zlib.compress(array.contiguous().view(torch.uint8).numpy().tobytes()))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
