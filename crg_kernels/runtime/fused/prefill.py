"""Prefills a prompt on the model's own modules, straight into the fused decoder's cache."""

import copy
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer

from crg_kernels.errors import UnsupportedError
from crg_kernels.models import caches
from crg_kernels.models.prompt import Prompt
from crg_kernels.runtime.fused.stack import Stack


def prefill(stack: Stack, prompt: Prompt, buffers: dict[int, Tensor]) -> tuple[Cache, Tensor]:
    """`buffers` are those of the layers that have keys. Returns the cache, and the last token's position ids.

    Recurrent layers stop before the last token, as they could not go back to it.
    """
    layers: dict[int, Any] = {index: _attention_layer(prompt, index, pair) for index, pair in buffers.items()}
    recurrent = {op.layer for op in stack.graph.recurrent_ops}
    layers |= {index: _recurrent_layer(prompt, index) for index in recurrent}
    cache = Cache(layers=[layers[index] for index in sorted(layers)])
    if recurrent or 0 < prompt.past == prompt.length - 1:
        prompt.prefill(cache, whole=False)
        inputs = prompt.step(None, cache)
    else:
        inputs = prompt.prefill(cache, whole=True)
    positions = inputs.get("position_ids")
    if positions is None:
        positions = prompt.ids.new_full((1, 1), prompt.length - 1)
    if stack.mrope:  # It takes (t, h, w), which may come after a row of text positions.
        positions = (positions[-3:] if positions.ndim == 3 else positions).expand(3, -1, -1)
    return cache, positions[..., -1:]


def _attention_layer(prompt: Prompt, index: int, buffer: Tensor) -> DynamicLayer:
    if past := prompt.past:
        for ours, theirs in zip(buffer, caches.stored(prompt.cache, index, past, past), strict=True):
            start = past - theirs.shape[2]
            ours[:, :, :start] = 0  # A sliding layer has dropped the start.
            ours[:, :, start:past] = theirs
    return _InPlaceLayer(buffer, past)


def _recurrent_layer(prompt: Prompt, index: int) -> LinearAttentionLayer:
    """A copy, so that the caller's cache changes only once all has gone well."""
    if any(getattr(layer, "record_past", False) for layer in prompt.cache.layers):
        raise UnsupportedError("CRG cannot record a recurrent layer's past. Pass a cache that does not.")
    return copy.deepcopy(prompt.cache.layers[index]) if prompt.past else LinearAttentionLayer()


class _InPlaceLayer(DynamicLayer):
    """A cache layer that appends into our buffer [2, B, Hkv, capacity, D]."""

    def __init__(self, buffer: Tensor, length: int) -> None:
        super().__init__()
        self._buffer = buffer
        self.keys, self.values = buffer[..., :length, :]
        self.is_initialized = length > 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, end = self.keys.shape[2], self.keys.shape[2] + keys.shape[2]
        self._buffer[0, :, :, start:end], self._buffer[1, :, :, start:end] = keys, values
        self.keys, self.values = self._buffer[..., :end, :]
        self.is_initialized = True
        return (self.keys, self.values) if start else (keys, values)
