"""What has been emitted: stopping, streaming and the result of `generate`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from crg_kernels import gating
from crg_kernels.models.caches import CACHE_KEY


@dataclass
class Routes:
    """Route effects and gates, as [batch, step, layer, head]. Finished rows have 0 effects, unit gates."""

    layers: tuple[int, ...]  # The decoder layer at each index of the layer dimension.
    visual: Tensor  # Δvis
    text: Tensor  # Δtxt
    gates: Tensor  # g_txt
    proposals: Tensor  # [batch, step]: the token that the probe chose, which the effects are on.
    acted: Tensor  # [batch, step]: whether the position was gated or contrasted.
    shares: Tensor  # Each head's part in `grounding`, over the upper three quarters of the layers.

    @property
    def grounding(self) -> Tensor:
        """[batch, step]: the visual routes' share of all effects on the emitted token, from 0 to 1."""
        return self.shares.sum((2, 3))

    @property
    def vri(self) -> Tensor:
        return gating.vri(self.visual, self.text)


@dataclass
class GatedOutput(GenerateDecoderOnlyOutput):
    routes: Routes | None = None
    proposals: Tensor | None = None  # [batch, step]: the token that the probe chose.
    lengths: Tensor | None = None  # [batch]: the new tokens, up to and including the one that ended the row.


class Transcript:
    """Sees every emitted position once, in order, and never a draft."""

    def __init__(
        self, ids: Tensor, criteria: StoppingCriteriaList, options: Any, streamer: Any, routes: bool
    ) -> None:
        self.ids, self.steps = ids, 0
        self.done = [False] * len(ids)
        self.as_dict = bool(options.return_dict_in_generate)
        self.keeps_routes = routes
        self._streamer = streamer
        # The two usual criteria are decided on the host, which already knows the tokens.
        lengths = [x.max_length for x in criteria if type(x) is MaxLengthCriteria]
        self.limit = max(min(lengths, default=2**31) - ids.shape[1], 1)
        self.eos = {
            t for x in criteria if type(x) is EosTokenCriteria for t in x.eos_token_id.flatten().tolist()
        }
        self._criteria = StoppingCriteriaList(
            x for x in criteria if type(x) not in (MaxLengthCriteria, EosTokenCriteria)
        )
        pads = options._pad_token_tensor is not None and any(hasattr(x, "eos_token_id") for x in criteria)
        self._pad = int(options._pad_token_tensor) if pads else None
        self._scores: tuple[Tensor, ...] | None = () if self.as_dict and options.output_scores else None
        self._logits: tuple[Tensor, ...] | None = () if self.as_dict and options.output_logits else None
        self._routes: list[tuple[Tensor, Tensor, Tensor]] = []
        self._steps: list[
            tuple[list[int], list[bool], list[bool]]
        ] = []  # Proposals, gated rows and idle rows.
        self.latest: list[int] = []  # The tokens of the last position.

    @property
    def finished(self) -> bool:
        return self.steps >= self.limit or all(self.done)

    @property
    def idle(self) -> list[bool]:
        """The rows that only get padding. With no EOS token, transformers lets a stopped row write on."""
        return self.done if self._pad is not None else [False] * len(self.done)

    def padded(self, tokens: list[int]) -> list[int]:
        if self._pad is None:
            return tokens
        return [self._pad if done else token for token, done in zip(tokens, self.done, strict=True)]

    def add_routes(self, effects: Tensor, gates: Tensor, shares: Tensor) -> None:
        """Those of the positions just added, as [position, B, ...]."""
        self._routes.append((effects, gates, shares))

    def add(
        self, tokens: list[int], proposals: list[int], gated: list[bool], logits: Tensor, scores: Tensor
    ) -> list[int]:
        """Emit one position. Returns its tokens, with those of finished rows padded."""
        tokens = self.latest = self.padded(tokens)
        self._steps.append((self.padded(proposals), gated, self.idle))
        self.ids = extended(self.ids, tokens)
        self.steps += 1
        if self._scores is not None:
            self._scores += (scores.clone(),)
        if self._logits is not None:
            self._logits += (logits.clone(),)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        stops = self._criteria(self.ids, self._scores).tolist() if self._criteria else self.done
        self.done = [
            a or b or token in self.eos for a, b, token in zip(self.done, stops, tokens, strict=True)
        ]
        return tokens

    def result(self, cache: Any, layers: tuple[int, ...]) -> Tensor | GatedOutput:
        if self._streamer is not None:
            self._streamer.end()
        if not self.as_dict:
            return self.ids
        routes, (proposals, gated, idle) = None, self.ids.new_tensor(self._steps).permute(1, 2, 0)
        if self.keeps_routes:
            effects, gates, shares = (torch.cat(x).transpose(0, 1) for x in zip(*self._routes, strict=True))
            over = idle.bool()[..., None, None].to(gates.device)
            visual, text, shares = (x.masked_fill(over, 0) for x in (*effects.unbind(-1), shares))
            routes = Routes(layers, visual, text, gates.masked_fill(over, 1), proposals, gated.bool(), shares)
        fields = {"sequences": self.ids, "scores": self._scores, "logits": self._logits, CACHE_KEY: cache}
        return GatedOutput(routes=routes, proposals=proposals, lengths=(1 - idle).sum(1), **fields)


def extended(ids: Tensor, tokens: list[int]) -> Tensor:
    return torch.cat([ids, torch.tensor(tokens, device=ids.device)[:, None]], 1)
