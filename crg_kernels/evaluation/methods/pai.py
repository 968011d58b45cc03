"""Paying more attention to the image (Liu et al., 2024): the prompt without its image is the rival."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL.Image import Image
from torch import Tensor

from crg_kernels.decoding.variant import Variant
from crg_kernels.gating import plausible
from crg_kernels.jobs.method import Method, Request
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.prefill import Prefilled, Prefiller
from crg_kernels.ops.contract import Attention, attend

_ALPHA, _FIRST_LAYER, _GUIDANCE, _CUT = 0.5, 2, 1.1, 0.1


@dataclass(frozen=True)
class Pai(Method):
    rival = "blind"

    def variant(self, anatomy: Anatomy, requests: Sequence[Request]) -> Variant:
        return Variant(attend=_attend)

    def prefill_rival(
        self, prefiller: Prefiller, images: Sequence[Image], prompts: Sequence[str], max_new_tokens: int
    ) -> list[Prefilled]:
        return prefiller.prefill([], prompts, max_new_tokens)

    def contrast(self, own: Tensor, rival: Tensor) -> Tensor:
        return (rival + _GUIDANCE * (own - rival)).masked_fill(~plausible(own, _CUT), -torch.inf)


def _attend(layer: int, inputs: Attention) -> Tensor:
    return attend(inputs, _raised if layer >= _FIRST_LAYER else None)[0]


def _raised(scores: Tensor) -> Tensor:
    return scores + _ALPHA * scores.abs()
