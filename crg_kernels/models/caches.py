"""Reading transformers' caches, and running a forward pass that does not advance them."""

import copy
from dataclasses import fields
from functools import cache as memoised
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from transformers import cache_utils
from transformers.generation import GenerateDecoderOnlyOutput

from crg_kernels.errors import InputError, UnsupportedError

# transformers renamed the keyword, and the older releases ignore the new name in silence.
CACHE_KEY = "cache" if "cache" in {f.name for f in fields(GenerateDecoderOnlyOutput)} else "past_key_values"

_PLAIN_LAYERS = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "StaticLayer",
    "StaticSlidingWindowLayer",
    "DummyLayer",
)


def passed_cache(kwargs: dict[str, Any]) -> Any:
    """The cache among a caller's keywords, under either name."""
    return next((kwargs[key] for key in (CACHE_KEY, "past_key_values") if kwargs.get(key) is not None), None)


def length_of(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def layers_with_keys(cache: Any) -> list[int]:
    """Not the recurrent layers, those that borrow another's keys, or those still empty."""
    return [index for index, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None]


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin)


def require_plain(cache: Any) -> None:
    """Refuse caches whose stored keys are not the ones that attention reads."""
    kinds = [type(layer).__name__ for layer in cache.layers if not is_recurrent(layer)]
    unread = ["an offloaded cache"] if cache.offloading else [x for x in kinds if x not in _PLAIN_LAYERS]
    if unread:
        raise UnsupportedError(f"CRG cannot read {unread[0]}. Use the default dynamic cache or a static one.")


def require_room(cache: Any, length: int) -> None:
    for layer in cache.layers:
        if type(layer) is cache_utils.StaticLayer and layer.max_cache_len < length:
            raise InputError(
                f"The static cache has room for {layer.max_cache_len} positions, and this call may fill "
                f"{length}. Raise its max_cache_len, or lower max_new_tokens."
            )


def stored(cache: Any, index: int, length: int, most: int) -> tuple[Tensor, Tensor]:
    """The last keys and values, `most` at most, of a layer that has seen `length` > 0 positions."""
    layer = cache.layers[index]
    end = min(length, layer.keys.shape[2])  # A sliding layer holds fewer, and a static one has room for more.
    return layer.keys[:, :, max(end - most, 0) : end], layer.values[:, :, max(end - most, 0) : end]


def growable_copy(cache: Any, config: Any) -> Any:
    """A dynamic cache with the same contents, which a static one may have no room to add to."""
    copied, length = cache_utils.DynamicCache(config=config), length_of(cache)
    for index, layer in enumerate(cache.layers):
        if is_recurrent(layer):
            copied.layers[index] = copy.deepcopy(layer)
        elif length and index in layers_with_keys(cache):
            # A sliding layer counts all positions that it is given, and keeps only the last.
            pair = (F.pad(x, (0, 0, length - x.shape[2], 0)) for x in stored(cache, index, length, length))
            copied.update(*pair, index)
    return copied


class Scratch:
    """Mixed into a copy of a cache: `update` hands back the token's own key and value, and stores nothing."""

    layers: list[Any]
    written: dict[int, tuple[Tensor, Tensor]]

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.written[layer_idx] = key, value
        return key, value

    def update_recurrent_state(self, state: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = self.layers[layer_idx]  # The backward pass needs the old state, which this would overwrite.
        layer.recurrent_states = tree_map_only(Tensor, Tensor.clone, layer.recurrent_states)
        return super().update_recurrent_state(state, layer_idx, *args, **kwargs)  # type: ignore[misc]

    def commit(self, cache: Any) -> None:
        """Advance the real cache by the token that went through this one."""
        for layer, advanced in zip(cache.layers, self.layers, strict=True):
            if advanced is not layer:
                vars(layer).update(tree_map_only(Tensor, Tensor.detach, _state(advanced)))
        for index, (key, value) in self.written.items():
            cache.update(key.detach(), value.detach(), index)


def scratch(cache: Any) -> Scratch:
    """A stand-in for `cache` during one one-token forward."""
    result = copy.copy(cache)
    result.__class__ = _scratch_type(result.__class__)
    result.written = {}
    result.layers = [copy.copy(layer) if is_recurrent(layer) else layer for layer in cache.layers]
    for layer in filter(is_recurrent, result.layers):
        vars(layer).update(tree_map_only(Tensor, Tensor.clone, _state(layer)))
    return result


@memoised
def _scratch_type(base: type) -> type:
    return type(f"Scratch{base.__name__}", (Scratch, base), {})


def _state(layer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in ("keys", "values")}
