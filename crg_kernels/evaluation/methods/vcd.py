"""Visual contrastive decoding (Leng et al., 2024): the same prompt with a noised image is the rival."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL.Image import Image
from torch import Tensor

from crg_kernels.gating import plausible
from crg_kernels.jobs.method import Method
from crg_kernels.models.prefill import Prefilled, Prefiller

_ALPHA, _CUT = 1.0, 0.1
_BETAS = 1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, 1000, dtype=torch.float64).sigmoid()
_SIGNAL = float((1 - _BETAS).prod())  # What is left after diffusion step 999.


@dataclass(frozen=True)
class Vcd(Method):
    rival = "noised"

    def prefill_rival(
        self, prefiller: Prefiller, images: Sequence[Image], prompts: Sequence[str], max_new_tokens: int
    ) -> list[Prefilled]:
        def noised(pixels: Tensor) -> Tensor:
            generator = self.generator(*(image.resize((8, 8)).tobytes() for image in images))
            noise = torch.randn(pixels.shape, generator=generator).to(pixels.device)
            return (_SIGNAL**0.5 * pixels + (1 - _SIGNAL) ** 0.5 * noise).to(pixels.dtype)

        return prefiller.prefill(images, prompts, max_new_tokens, noised)

    def contrast(self, own: Tensor, rival: Tensor) -> Tensor:
        return ((1 + _ALPHA) * own - _ALPHA * rival).masked_fill(~plausible(own, _CUT), -torch.inf)
