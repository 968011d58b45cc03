"""Paying more attention to the image (Liu et al., 2024): it also contrasts with the prompt's text alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from crg_kernels.methods.base import Method, plausible
from crg_kernels.methods.settings import Strength
from crg_kernels.models.prompt import PER_TOKEN, text_positions
from crg_kernels.ops.contract import Attention, attend

_FIRST_LAYER = 2


class PAI(Method):
    name = "pai"

    boost: Strength = 0.5  # Its paper's α: a visual key's score s becomes s + α|s|.
    guidance: Strength = 1.1

    def default_layers(self, model_config: Any) -> tuple[int, int]:
        last = model_config.get_text_config(decoder=True).num_hidden_layers - 1
        return min(_FIRST_LAYER, last), last

    def attend(self, inputs: Attention) -> Tensor:
        output, _, _ = attend(inputs, rescore=lambda scores: scores + self.boost * scores.abs())
        return output

    def second_prompt(self, inputs: Mapping[str, Tensor], visual: Tensor) -> dict[str, Tensor]:
        """The image's positions become padding."""
        text = {name: inputs[name] for name in (*PER_TOKEN, "inputs_embeds") if name in inputs}
        text["attention_mask"] = inputs["attention_mask"] * ~visual
        text["position_ids"] = text_positions(text["attention_mask"])
        ids = inputs["input_ids"]
        if ids.shape[1]:  # The model would look for an image for each placeholder that is left.
            ids = torch.where(visual[:, -ids.shape[1] :], ids[:, -1:], ids)
        return text | {"input_ids": ids}

    def guide(self, logits: Tensor, second_logits: Tensor) -> Tensor:
        with_image, without = logits.log_softmax(-1), second_logits.log_softmax(-1)
        scores = without + self.guidance * (with_image - without)
        return scores.masked_fill(~plausible(logits), -torch.inf)
