"""The decoder for any model: its own modules, with autograd, one position at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import DynamicCache

from crg_kernels import ops
from crg_kernels.errors import UnsupportedError
from crg_kernels.models import caches
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.prompt import Prompt
from crg_kernels.ops.contract import wide_dtype
from crg_kernels.runtime import routing
from crg_kernels.runtime.interface import Needs


class GeneralDecoder(routing.Handler):
    """The probe is the model's forward. The gated forward replays the layers from the first gated one.

    `transform` is what the model does to its head's output.
    """

    attends = True

    def __init__(
        self, anatomy: Anatomy, prompt: Prompt, needs: Needs, transform: Callable[[Tensor], Tensor]
    ) -> None:
        self._anatomy, self._prompt, self._needs, self._transform = anatomy, prompt, needs, transform
        self._replayed = set(anatomy.layers[needs.layers[0] :]) if needs.measures else set()
        self._gated = [anatomy.attention[index] for index in needs.layers if needs.measures]
        weights = list(
            chain(anatomy.decoder.parameters(), anatomy.decoder.buffers(), anatomy.head.parameters())
        )
        self._inference_weights = any(weight.is_inference() for weight in weights)
        self._offloaded = any(weight.is_meta for weight in weights)
        self._length = prompt.length - 1
        self._gates: dict[nn.Module, Tensor] = {}
        self._calls: dict[nn.Module, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self._scratches: list[caches.Scratch] = []
        self._visible: dict[tuple[int, int], tuple[Tensor, Any]] = {}
        self._attended: list[tuple[ops.Attention, Tensor]] = []  # By the probe, in the measured layers.
        self._prefill()

    def _prefill(self) -> None:
        prompt, cache = self._prompt, self._prompt.cache
        if prompt.past or any(map(caches.is_recurrent, cache.layers)):
            prompt.prefill(cache, whole=False)
            return
        # Where the prompt attends in both directions, the earlier entries depend on its last token.
        whole = DynamicCache()
        prompt.prefill(whole, whole=True)
        for index, layer in enumerate(whole.layers):
            if layer.is_initialized and self._length:
                cache.update(layer.keys[:, :, :-1], layer.values[:, :, :-1], index)
            layer.keys = layer.values = None

    def probe(self, token: Tensor | None) -> Tensor:
        anatomy, prompt = self._anatomy, self._prompt
        with self._recording_gradients():
            shape = (len(prompt.kinds), len(self._gated), anatomy.heads, 2)
            self._unit = prompt.kinds.new_ones(shape, dtype=wide_dtype(anatomy.model.dtype)).requires_grad_()
            self._gates = dict(zip(self._gated, self._unit.unbind(1), strict=True))
            self._kinds = prompt.kinds_up_to(self._length)
            self._scratches.append(caches.scratch(prompt.cache))
            with torch.no_grad(), routing.handling(anatomy, self):
                inputs = prompt.step(token, self._scratches[0])
                self._logits = anatomy.model(**inputs, return_dict=True).logits[:, -1]
        return self._result(self._logits)

    def effects(self, direction: Tensor) -> Tensor:
        with torch.inference_mode(False):
            seed = direction[0].to(self._logits, copy=True)
            outputs = [output for _, output in self._attended]
            effects, *self._head_gradients = torch.autograd.grad(
                self._logits, [self._unit, *outputs], seed, retain_graph=True
            )
            return effects[None]

    def attention(self) -> Iterator[tuple[ops.Attention, Tensor]]:
        return zip((inputs for inputs, _ in self._attended), self._head_gradients, strict=True)

    def intervene(self, gates: Tensor, first: int) -> Tensor:
        return torch.cat([self.regate(one[None], one[:0])[0] for one in gates])

    def regate(self, gates: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._result(self._transform(self.replay(gates[0])))[None]
        return logits, logits[:0]

    def replay(self, gates: Tensor) -> Tensor:
        """The head's output for the pending position under gates [B, layer, head, 2]."""
        self._gates = dict(zip(self._gated, gates.unbind(1), strict=True))
        probed, fresh = self._scratches[0], caches.scratch(self._prompt.cache)
        self._scratches[1:] = [fresh]
        hidden: Any = None
        with routing.handling(self._anatomy, self):
            for layer, (args, kwargs) in self._calls.items():
                args = tuple(fresh if x is probed else x for x in args)
                kwargs = {name: fresh if x is probed else x for name, x in kwargs.items()}
                hidden = layer(args[0] if hidden is None else hidden, *args[1:], **kwargs)
                hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return self._anatomy.head(self._anatomy.norm(hidden))[:, -1]

    def accept(self, count: int, carried: list[int] | None = None) -> None:
        self._scratches[0].commit(self._prompt.cache)
        self._length += 1
        del self._logits
        for per_step in (self._scratches, self._calls, self._visible, self._attended):
            per_step.clear()

    def finish(self) -> None:
        """The cache is up to date after every step."""

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module in self._replayed and module not in self._calls:
            torch.set_grad_enabled(True)  # The graph starts here, whether or not the weights are frozen.
            self._calls[module] = args, kwargs

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        # Some layers borrow another's keys, so the key itself says which layer of the cache is meant.
        owners = (
            i for scratch in self._scratches for i, own in reversed(scratch.written.items()) if own[0] is k
        )
        index = next(owners, None)
        if index is None:
            raise UnsupportedError("its attention does not read keys as they are cached")
        past = k.detach()[:, :, :0], v.detach()[:, :, :0]
        if self._length:
            _, offset = self._prompt.cache.get_mask_sizes(1, index)
            past = caches.stored(self._prompt.cache, index, self._length, self._length - offset)
        count = past[0].shape[2]
        if (id(mask), count) not in self._visible:  # Holding the mask keeps its id from being reused.
            self._visible[id(mask), count] = (
                routing.visible(self._kinds[:, self._length - count :], mask),
                mask,
            )
        kinds, gates = self._visible[id(mask), count][0], self._gates.get(module)
        past = _ordinary(past[0]), _ordinary(past[1])
        inputs = routing.one_query((q, k, v), past, kinds, gates, options)
        if self._needs.attend:
            return self._needs.attend(module.layer_idx, inputs)
        output = ops.gated_attention(inputs, self._needs.backend)
        if gates is not None and gates.requires_grad:
            self._attended.append((inputs, output))
        return output

    def _result(self, logits: Tensor) -> Tensor:
        return logits.detach().to(self._kinds.device, wide_dtype(logits.dtype))

    @contextmanager
    def _recording_gradients(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
            if self._inference_weights:
                stack.enter_context(_OrdinaryTensors())
            if self._offloaded:  # Or the graph would keep every upper layer's weights on the accelerator.
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            yield


def _ordinary(x: Tensor) -> Tensor:
    """Autograd refuses to save a tensor made in inference mode, but takes another over the same memory."""
    if not x.is_inference() or x.is_meta or torch.is_inference_mode_enabled():
        return x
    alias = torch.empty(0, dtype=x.dtype, device=x.device)
    return alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class _OrdinaryTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            args, kwargs = tree_map_only(Tensor, _ordinary, (args, kwargs))
        return func(*args, **kwargs or {})
