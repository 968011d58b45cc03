"""Redirects a decoder's attention calls to whoever handles them in the current thread.

The swap holds no per-call state, so threads can share a model.
"""

import copy
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from crg_kernels import ops
from crg_kernels.errors import UnsupportedError
from crg_kernels.models.anatomy import Anatomy

NAME = "crg"


class Handler:
    """Receives the calls of one model's modules while `handling` is in force."""

    attends = False  # Otherwise the model runs its own attention, and `attend` is never called.
    sets_gates = False  # By hand, which rules out a gated `generate`.

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The model or one of its decoder layers is about to run."""

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        """The attention output as [B, Tq, H, D]."""
        raise NotImplementedError


_handlers: ContextVar[Mapping[object, Handler]] = ContextVar("crg_handlers", default=MappingProxyType({}))
# Weak, so that a use whose clean-up was interrupted still ends.
_users: WeakKeyDictionary[nn.Module, WeakSet[Anatomy]] = WeakKeyDictionary()
_lock = threading.RLock()


def handler_of(part: object) -> Handler | None:
    """That of a model, a decoder layer, an attention module or its routed config."""
    return _handlers.get().get(part)


@contextmanager
def handling(anatomy: Anatomy, handler: Handler) -> Iterator[None]:
    """Only within `swapped`."""
    attention = anatomy.attention.values()
    parts = (anatomy.model, *anatomy.layers, *attention, *(module.config for module in attention))
    token = _handlers.set({**_handlers.get(), **dict.fromkeys(parts, handler)})
    try:
        yield
    finally:
        _handlers.reset(token)


class RoutedConfig:
    """An attention module's view of its config, which names our implementation while a handler attends.

    The model's own config stays as it is: it still decides the masks and the attention of the
    prefill, other instances may share it, and it is what gets saved.
    """

    def __init__(self, stock: Any) -> None:
        self.stock, self.pinned = stock, False

    @property
    def _attn_implementation(self) -> str:
        """Flash attention reads it too, to choose its kernel."""
        handler = handler_of(self)
        return NAME if handler is not None and handler.attends else self.stock._attn_implementation

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):  # Copying and pickling ask before there is a state.
            raise AttributeError(name)
        return getattr(self.stock, name)


def on_enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (handler := handler_of(module)) is not None:
        handler.enter(module, args, kwargs)


@contextmanager
def swapped(anatomy: Anatomy, pin: bool | None = None) -> Iterator[None]:
    """Swap the attention for the block. `pin`, if given, says whether the swap outlives it."""
    model, hooked = anatomy.model, (anatomy.model, *anatomy.layers)
    users, user = _users.setdefault(model, WeakSet()), copy.copy(anatomy)
    try:
        with _lock:
            users.add(user)
            for module in anatomy.attention.values():
                if not isinstance(module.config, RoutedConfig):
                    module.config = RoutedConfig(module.config)
                if pin is not None:
                    module.config.pinned = pin
            for module in hooked:
                if on_enter not in module._forward_pre_hooks.values():
                    module.register_forward_pre_hook(on_enter, with_kwargs=True)
        yield
    finally:
        with _lock:
            users.discard(user)
            routed = [
                module for module in anatomy.attention.values() if isinstance(module.config, RoutedConfig)
            ]
            if not users and not any(module.config.pinned for module in routed):
                for module in routed:
                    module.config = module.config.stock
                for module in hooked:  # By identity, not by handle: the model may be a deep copy.
                    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is on_enter]:
                        del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def visible(kinds: Tensor, mask: Any) -> Tensor:
    """`kinds` [B, T] of the keys before the last query, with those that the model's mask hides as padding."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return kinds
    row = mask[:, 0, -1, : kinds.shape[1]].to(kinds.device)
    hidden = ~row if row.dtype == torch.bool else row < -1e4
    return kinds.masked_fill(hidden, ops.PADDING)


def one_query(
    own: tuple[Tensor, Tensor, Tensor],
    past: tuple[Tensor, Tensor],
    kinds: Tensor,
    gates: Tensor | None,
    options: dict[str, Any],
) -> ops.Attention:
    """The inputs of route attention, from transformers' [B, heads, T, D] tensors and gates [B, H, 2]."""
    if options.get("s_aux") is not None:
        raise UnsupportedError("Attention sinks belong to neither route, so this model cannot be gated.")
    device, dtype = own[2].device, own[2].dtype  # Under autocast, RoPE leaves q and k wider than v.
    q, k, v = (x.transpose(1, 2).to(dtype) for x in own)
    return ops.attention_inputs(
        q,
        k,
        v,
        past[0].to(device, dtype),
        past[1].to(device, dtype),
        kinds.to(device),
        gates=None if gates is None else gates[:, None].to(device),
        scale=options.get("scaling"),
        window=options.get("sliding_window"),
        softcap=options.get("softcap"),
    )
