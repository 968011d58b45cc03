"""What has been emitted: stopping, streaming and the result of `generate`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from crg_kernels import gating
from crg_kernels.decoders.caches import CACHE_KEY


@dataclass
class Routes:
    """Route effects and gates, as [batch, step, layer, head]. Finished rows have 0 effects, unit gates."""

    layers: tuple[int, ...]  # The decoder layer at each index of the layer dimension.
    visual: Tensor  # Δvis
    text: Tensor  # Δtxt
    gates: Tensor  # g_txt
    proposals: Tensor  # [batch, step]: the token that the probe chose.

    @property
    def vri(self) -> Tensor:
        return gating.vri(self.visual, self.text)


@dataclass
class GatedOutput(GenerateDecoderOnlyOutput):
    routes: Routes | None = None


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
        self._routes: list[tuple[Tensor, Tensor, list[int]]] = []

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

    def add_routes(self, effects: Tensor, gates: Tensor, proposals: list[int]) -> None:
        """Record the routes of the position that `add` is about to get."""
        if any(self.idle):
            done = torch.tensor(self.idle, device=gates.device)[:, None, None]
            effects, gates = effects.masked_fill(done[..., None], 0), gates.masked_fill(done, 1)
        self._routes.append((effects, gates, self.padded(proposals)))

    def add(self, tokens: list[int], logits: Tensor, scores: Tensor) -> list[int]:
        """Emit one position. Returns its tokens, with those of finished rows padded."""
        tokens = self.padded(tokens)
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
        routes = None
        if self.keeps_routes:
            effects, gates, proposals = zip(*self._routes, strict=True)
            visual, text = torch.stack(effects, 1).unbind(-1)
            routes = Routes(layers, visual, text, torch.stack(gates, 1), self.ids.new_tensor(proposals).T)
        fields = {"sequences": self.ids, "scores": self._scores, "logits": self._logits, CACHE_KEY: cache}
        return GatedOutput(routes=routes, **fields)


def extended(ids: Tensor, tokens: list[int]) -> Tensor:
    return torch.cat([ids, torch.tensor(tokens, device=ids.device)[:, None]], 1)
