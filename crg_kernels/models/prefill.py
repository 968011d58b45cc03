"""Prompts prefilled once, from which any number of batches can then decode."""

from collections.abc import Callable, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache

from crg_kernels.inputs.chat import Chat
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.caches import CACHE_KEY
from crg_kernels.models.features import Features
from crg_kernels.models.prompt import PER_TOKEN, Prompt, prepared
from crg_kernels.runtime.fused.stack import is_llama_shaped


class Prefilled(NamedTuple):
    """One prompt. `cache` has each layer's keys and values for all of its tokens but the last."""

    inputs: dict[str, Tensor]
    cache: dict[int, Tensor]  # [2, Hkv, T - 1, D]. Empty for a recurrent model, whose inputs are then whole.

    @property
    def size(self) -> int:
        return sum(x.nbytes for x in (*self.inputs.values(), *self.cache.values()))


class Prefiller:
    def __init__(self, chat: Chat, features: Path | None = None) -> None:
        self.chat, self.anatomy = chat, Anatomy(chat.model)
        self.features = Features(self.anatomy, features)
        # A recurrent state cannot be cut or padded, so such a model decodes one request at a time.
        self.batches = len(self.anatomy.attention) == len(self.anatomy.layers)

    @torch.no_grad()
    def prefill(
        self,
        images: Sequence[Image],
        prompts: Sequence[str],
        max_new_tokens: int,
        distort: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Prefilled]:
        """Each of the prompts about the same images. `distort` changes the normalised pixels."""

        def alone(prompt: str) -> Prefilled:
            inputs = dict(self.chat.inputs(images, prompt, max_new_tokens))
            if distort and images:
                inputs["pixel_values"] = distort(inputs["pixel_values"])
            return self._whole(inputs) if self.batches else Prefilled(inputs, {})

        first, others = alone(prompts[0]), prompts[1:]
        if others and is_llama_shaped(self.anatomy):  # Elsewhere a prompt may attend in both directions.
            own, *rest = (self.chat.unexpanded(len(images), prompt) for prompt in prompts)
            shared = len(commonprefix([ids[:-1] for ids in (own, *rest)]))  # noqa: RUF071 (not paths)
            ids, tail = first.inputs["input_ids"], own[shared:]
            # The processor, which is slow on images, need not see prompts that differ only after them.
            if (
                shared
                and ids[0, -len(tail) :].tolist() == tail
                and not set(tail) & set(self.anatomy.placeholders)
            ):
                start, tails = ids.shape[1] - len(tail), [x[shared:] for x in rest]
                self.chat.require_room(start + max(map(len, tails)), max_new_tokens)
                return [first, *self._continued(first, start, tails)]
        return [first, *map(alone, others)]

    def _whole(self, inputs: dict[str, Any]) -> Prefilled:
        ids, kwargs = prepared(self.anatomy.model, inputs)
        cache = DynamicCache()
        with self.features.remembering():
            Prompt(self.anatomy, ids, kwargs).prefill(cache, whole=True)
        per_token = {name: kwargs[name] for name in PER_TOKEN if name in kwargs}
        return Prefilled(per_token | {"input_ids": ids}, _row(cache, 0, ids.shape[1] - 1))

    def _continued(self, first: Prefilled, start: int, tails: list[list[int]]) -> list[Prefilled]:
        """Prompts that are `first` up to `start`. Padding goes on the right, where no real token sees it."""
        longest = max(map(len, tails))
        steps = torch.arange(longest, device=first.inputs["input_ids"].device)
        rows = []
        for tail in tails:
            rest = {
                name: x[..., start, None].expand(*x.shape[:-1], longest) for name, x in first.inputs.items()
            }
            rest["input_ids"] = steps.new_tensor([tail + tail[-1:] * (longest - len(tail))])
            rest["position_ids"] = rest["position_ids"] + steps
            rows.append(
                {name: torch.cat([x[..., :start], rest[name]], -1) for name, x in first.inputs.items()}
            )
        cache = DynamicCache()
        for index, pair in first.cache.items():
            cache.update(*pair[:, None, :, :start].expand(-1, len(tails), -1, -1, -1), index)
        batch = {name: torch.cat([row[name] for row in rows], -2) for name in first.inputs}
        ids, kwargs = prepared(self.anatomy.model, batch)
        Prompt(self.anatomy, ids, kwargs | {CACHE_KEY: cache}).prefill(cache, whole=False)
        ends = [start + len(tail) for tail in tails]
        return [
            Prefilled({name: x[..., :end] for name, x in row.items()}, _row(cache, index, end - 1))
            for index, (row, end) in enumerate(zip(rows, ends, strict=True))
        ]

    def batch(self, prompts: Sequence[Prefilled]) -> dict[str, Any]:
        """The arguments of a `generate` that goes on from these prompts, padded on the left."""
        if not self.batches:
            (only,) = prompts
            return dict(only.inputs)
        length = max(prompt.inputs["input_ids"].shape[1] for prompt in prompts)
        filler = min({0, 1, 2} - set(self.anatomy.placeholders))

        def joined(name: str) -> Tensor:
            value = filler if name == "input_ids" else 0
            rows = (prompt.inputs[name] for prompt in prompts)
            return torch.cat([F.pad(x, (length - x.shape[-1], 0), value=value) for x in rows], -2)

        cache = DynamicCache(config=self.anatomy.decoder.config)
        for index in prompts[0].cache:
            pairs = (prompt.cache[index] for prompt in prompts)
            cache.update(
                *torch.stack([F.pad(x, (0, 0, length - 1 - x.shape[2], 0)) for x in pairs], 1), index
            )
        names = set.intersection(*(set(prompt.inputs) for prompt in prompts))
        return {name: joined(name) for name in names} | {CACHE_KEY: cache}


def _row(cache: Any, row: int, length: int) -> dict[int, Tensor]:
    return {
        index: torch.stack([layer.keys[row, :, :length], layer.values[row, :, :length]])
        for index, layer in enumerate(cache.layers)
        if layer.is_initialized
    }
