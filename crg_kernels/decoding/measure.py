"""The backward pass of the decoding loop: the effects on pending positions' tokens."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from crg_kernels import gating, meter
from crg_kernels.errors import CRGWarning
from crg_kernels.runtime.interface import Decoder


def measure(
    decoder: Decoder,
    logits: Sequence[Tensor],
    tokens: Sequence[Tensor],
    yes_no: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """(Δvis, Δtxt) [pending, B, layer, head, 2] as two factors, of which the first never underflows.

    With `yes_no`, the first position is scored by that objective.
    """
    meter.count(upper_sweeps=1)
    with meter.phase("gradient"):
        # One position at a time: how torch rounds a sum depends on the rows beside it.
        gradients = list(map(gating.token_gradient, logits, tokens))
        if yes_no:
            _warn_unless_answering(logits[0], yes_no)
            gradients[0] = gating.answer_gradient(logits[0], *yes_no)
        direction, factor = map(torch.stack, zip(*gradients, strict=True))
        return decoder.effects(direction), factor[..., None, None]


def _warn_unless_answering(logits: Tensor, yes_no: tuple[int, int]) -> None:
    mass = float(logits.softmax(-1)[:, list(yes_no)].sum(-1).min())
    if mass < 0.05:
        warnings.warn(
            f"objective='yes_no', but Yes and No (ids {yes_no}) hold only {mass:.1%} of the first token's "
            "probability. Is the prompt a yes/no question in the model's chat template?",
            CRGWarning,
            stacklevel=2,
        )
