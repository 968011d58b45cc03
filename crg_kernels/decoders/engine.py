"""Chooses a model's decoder, and trusts neither until it has reproduced the model's own logits."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from crg_kernels import ops
from crg_kernels.config import CRGConfig
from crg_kernels.decoders import routing
from crg_kernels.decoders.anatomy import Anatomy
from crg_kernels.decoders.fused import FusedDecoder, NotFusable, Pool, Stack
from crg_kernels.decoders.general import GeneralDecoder
from crg_kernels.decoders.interface import Decoder, Needs
from crg_kernels.decoders.prompt import Prompt
from crg_kernels.errors import BackendError, NumericalError, UnsupportedError

Transform = Callable[[Tensor], Tensor]


class Engine:
    """What is worth keeping between one model's requests. It does not keep the model alive."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._transform: Transform | None = None
        self._fingerprint: object = None
        self._pools: dict[ops.Kernels, Pool | None] = {}
        self.reason = ""  # Why the latest request could not use the fused decoder.

    def fused(self, anatomy: Anatomy, config: CRGConfig) -> Pool | None:
        """The fused decoder's workspaces, or None if the general decoder is to run. Raises if neither can."""
        anatomy.require_no_checkpointing()
        with self._lock:
            try:
                if config.decoder == "general":
                    raise NotFusable("decoder='general' was asked for")
                return self._pool(anatomy, config.backend)
            except NotFusable as error:
                self.reason = str(error)
            if config.decoder == "fused":
                raise UnsupportedError(f"The fused decoder cannot run: {self.reason}. Use decoder='auto'.")
            if anatomy.model.device.type != "meta":
                ops.kernels(config.backend, anatomy.model.device, anatomy.model.dtype)
            if self._transform is None:
                self._transform = _check_general(anatomy, config.backend)
            return None

    @contextmanager
    def decoder(self, anatomy: Anatomy, pool: Pool | None, prompt: Prompt, needs: Needs) -> Iterator[Decoder]:
        """A decoder that has prefilled `prompt`."""
        if pool is None:
            assert self._transform is not None
            yield GeneralDecoder(anatomy, prompt, needs, self._transform)
        else:
            with pool.borrow(len(prompt.kinds), needs) as workspace:
                yield FusedDecoder(workspace, prompt, needs)

    def release(self) -> None:
        for pool in filter(None, list(self._pools.values())):
            pool.clear()

    def _pool(self, anatomy: Anatomy, backend: ops.Backend) -> Pool:
        try:
            stack = Stack(anatomy)
        except NotFusable:
            self._fingerprint, self._pools = None, {}
            raise
        if stack.fingerprint != self._fingerprint:  # The weights have moved or been replaced.
            self._fingerprint, self._pools = stack.fingerprint, {}
        kernels = ops.kernels(backend, stack.device, stack.dtype)
        if kernels not in self._pools:
            pool, needs = Pool(stack, kernels), Needs((0,), backend, measures=False)
            with _trial(anatomy) as (prompt, expected), self.decoder(anatomy, pool, prompt, needs) as decoder:
                agrees = _distance(decoder.probe(None), expected) <= _tolerance(anatomy)
            self._pools[kernels] = pool if agrees else None
        if (found := self._pools[kernels]) is None:
            raise NotFusable("it does not reproduce the model's logits")
        return found


_engines: WeakKeyDictionary[nn.Module, Engine] = WeakKeyDictionary()


def engine_of(model: nn.Module) -> Engine:
    return _engines.setdefault(model, Engine())


def release(model: nn.Module) -> None:
    """Free the model's workspaces."""
    if model in _engines:
        _engines[model].release()


@contextmanager
def _trial(anatomy: Anatomy) -> Iterator[tuple[Prompt, Tensor]]:
    """A short text prompt, and the logits that the model itself gives for it."""
    model = anatomy.model
    size = anatomy.decoder.config.vocab_size
    tokens = [token for i in range(7) if (token := (size // 7 + 11 * i) % size) not in anatomy.placeholders]
    ids = torch.tensor([tokens], device="cpu" if model.device.type == "meta" else model.device)
    kwargs = {"attention_mask": torch.ones_like(ids), "position_ids": torch.ones_like(ids).cumsum(1) - 1}
    with torch.no_grad(), routing.swapped(anatomy), routing.handling(anatomy, routing.Handler()):
        expected = model(**model.prepare_inputs_for_generation(ids, **kwargs), return_dict=True).logits[:, -1]
        if not expected.isfinite().all():
            raise NumericalError(
                f"{anatomy.name} gives non-finite logits even without CRG. Check its weights, or load it "
                "in bfloat16 or float32."
            )
        yield Prompt(anatomy, ids, kwargs), expected


def _check_general(anatomy: Anatomy, backend: ops.Backend) -> Transform:
    """The transform after the head with which unit gates give the model's own logits."""
    try:
        with _trial(anatomy) as (prompt, expected):
            decoder = GeneralDecoder(anatomy, prompt, Needs(tuple(anatomy.attention), backend), lambda x: x)
            probed = decoder.probe(None)
            effects = decoder.effects(torch.ones_like(probed)[None])[0]
            raw = decoder.replay(torch.ones_like(effects))
            transform = min(_transforms(anatomy.model.config), key=lambda f: _distance(f(raw), probed))
            error = max(_distance(probed, expected), _distance(transform(raw), expected))
            if not error <= _tolerance(anatomy):
                raise UnsupportedError(f"with unit gates its logits differ from its own by {error:.0%}")
            return transform
    except (BackendError, NumericalError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # An unknown architecture can fail in any way.
        remedy = (
            "Call model.eval()." if anatomy.model.training else "docs/models.md lists the models that work."
        )
        raise UnsupportedError(f"{anatomy.name} cannot be gated: {error}. {remedy}") from error


def _transforms(config: Any) -> Iterator[Transform]:
    """What families do after the head. Whether a class applies what its config names varies by release."""
    yield lambda x: x
    text = config.get_text_config(decoder=True)
    if cap := getattr(text, "final_logit_softcapping", None):
        yield lambda x: torch.tanh(x / cap) * cap
    if divisor := getattr(text, "logits_scaling", None):
        yield lambda x: x / divisor
    if factor := getattr(text, "logit_scale", None):
        yield lambda x: x * factor


def _distance(logits: Tensor, expected: Tensor) -> float:
    logits, expected = (x.cpu().double().log_softmax(-1) for x in (logits, expected))
    return float((logits - expected).std() / expected.std().clamp(min=1e-30))


def _tolerance(anatomy: Anatomy) -> float:
    """Above what rounding gives in a deep model, TF32 included, and below what another architecture gives."""
    model = anatomy.model
    coarse = getattr(model, "is_quantized", False) or any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    return 0.15 if coarse or anatomy.head.weight.element_size() < 4 else 0.01
