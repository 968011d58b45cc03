"""Gates set by hand."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crg_kernels import ops
from crg_kernels.errors import InputError
from crg_kernels.hf.attention import ordinary_attention
from crg_kernels.models import caches
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.arithmetic import widening
from crg_kernels.models.history import History, remember, with_history
from crg_kernels.models.prompt import require_left_padding, visual_keys
from crg_kernels.ops.precision import wide_dtype
from crg_kernels.runtime import routing


@contextmanager
def gated(
    model: Any,
    visual: Tensor | float = 1.0,
    text: Tensor | float = 1.0,
    *,
    positions: Literal["last", "all"] = "last",
    visual_mask: Tensor | None = None,
    backend: ops.Backend = "auto",
) -> Iterator[None]:
    """Run this thread's forward passes under gates that broadcast to [batch, attention layer, head].

    The gates act on each pass's last position, or on all, and outputs are differentiable in them.
    `visual_mask` [batch, length] marks the visual keys where the input ids cannot: with
    `inputs_embeds`, or a cache filled outside the block. Positions after its end are text.
    """
    if positions not in ("last", "all"):
        raise InputError(f"positions must be 'last' or 'all', not {positions!r}.")
    anatomy = Anatomy(model)
    handler = _ManualGates(anatomy, (visual, text), positions == "all", visual_mask, backend)
    with routing.swapped(anatomy), routing.handling(anatomy, handler), widening(anatomy.model):
        yield


class _ManualGates(routing.Handler):
    attends = sets_gates = True

    def __init__(
        self,
        anatomy: Anatomy,
        gates: tuple[Tensor | float, ...],
        everywhere: bool,
        visual_mask: Tensor | None,
        backend: ops.Backend,
    ) -> None:
        self._anatomy, self._everywhere, self._given, self._backend = (
            anatomy,
            everywhere,
            visual_mask,
            backend,
        )
        self._index = {module: index for index, module in enumerate(anatomy.attention.values())}
        self._routes = [torch.as_tensor(gate, dtype=wide_dtype(anatomy.model.dtype)) for gate in gates]
        self._kinds: Tensor | None = None
        self._cache: Any = None
        self._broadcast(max(len(gate) if gate.ndim == 3 else 1 for gate in self._routes))

    def _broadcast(self, batch: int) -> None:
        shape, device = (batch, len(self._index), self._anatomy.heads), self._anatomy.model.device
        try:
            self._gates = torch.stack([gate.to(device).expand(shape) for gate in self._routes], -1)
        except RuntimeError as error:
            shapes = " and ".join(str(list(gate.shape)) for gate in self._routes)
            raise InputError(
                f"Gates of shapes {shapes} do not broadcast to [batch, layer, head] = {list(shape)}."
            ) from error

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is not self._anatomy.model:
            self._cache = caches.passed_cache(kwargs)  # The model may have made one.
            return
        self._anatomy.require_no_checkpointing()
        ids, cache = args[0] if args else kwargs.get("input_ids"), caches.passed_cache(kwargs)
        batch, count = (kwargs["inputs_embeds"] if ids is None else ids).shape[:2]
        past = caches.length_of(cache)
        visual = visual_keys(self._anatomy, ids, self._given, batch)
        if self._given is not None:
            visual = F.pad(visual, (0, past + count - visual.shape[1]))
        self._kinds = with_history(visual, cache, past + count).to(torch.int8)
        mask = kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == self._kinds.shape:
            self._kinds.masked_fill_(mask.to(visual.device) == 0, ops.PADDING)
        if not self._everywhere:
            require_left_padding(self._kinds)
        self._broadcast(batch)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        if self._kinds is None:
            raise InputError(
                "Inside crg.gated, call the model itself, as model(...): its input ids mark the routes."
            )
        gates, kinds = self._gates[:, self._index[module]], self._kinds[:, -k.shape[2] :].to(k.device)
        if self._index[module] == len(self._index) - 1:  # These routes belong to this forward and its cache.
            if self._cache is not None:
                remember(self._cache, History(self._kinds == ops.VISUAL))
            self._kinds = self._cache = None
        own = kinds.shape[1] - 1  # A static cache has unused room after it.
        if q.shape[2] == 1 and not (
            k.requires_grad or v.requires_grad or (kinds[:, own] == ops.VISUAL).any()
        ):
            past, kinds = (k[:, :, :own], v[:, :, :own]), routing.visible(kinds[:, :own], mask)
            token = q, k[:, :, own, None], v[:, :, own, None]
            return ops.gated_attention(routing.one_query(token, past, kinds, gates, options), self._backend)
        # The kernels take one query and a constant cache. Here O_vis is attention over the visual values.
        visual = F.pad(kinds == ops.VISUAL, (0, k.shape[2] - own - 1))[:, None, :, None]
        with routing.handling(self._anatomy, routing.Handler()):
            both, _ = ordinary_attention(module)(module, q, k, v, mask, **options)
            o_vis, _ = ordinary_attention(module)(module, q, k, v * visual, mask, **options)
        g_vis, g_txt = gates[:, None, :, None].to(both.device).unbind(-1)
        output = (g_txt * both + (g_vis - g_txt) * o_vis).to(both.dtype)
        return output if self._everywhere else torch.cat([both[:, :-1], output[:, -1:]], 1)
