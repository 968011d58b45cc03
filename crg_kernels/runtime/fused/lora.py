"""PEFT's LoRA layers, as the low-rank products that they add just now."""

from typing import Any, NamedTuple

from torch import nn

from crg_kernels.runtime.fused.provenance import NotFusable

_LAYERS = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("peft.tuners.lora.bnb", "Linear8bitLt"),
}


class Adapter(NamedTuple):
    down: nn.Linear  # PEFT's A,
    up: nn.Linear  # and its B.
    scaling: float


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in _LAYERS


def split(module: Any) -> tuple[nn.Linear, list[Adapter]]:
    """A linear layer's own weights, and its active adapters."""
    if not is_lora(module):
        return module, []
    if module.merged and module.disable_adapters:
        raise NotFusable("its merged adapters are disabled, which PEFT carries out during a forward")
    if module.merged or module.disable_adapters:
        return module.base_layer, []
    return module.base_layer, [_adapter(module, x) for x in module.active_adapters if x in module.lora_A]


def _adapter(module: Any, name: str) -> Adapter:
    down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    if name in module.lora_variant:
        raise NotFusable(f"its adapter {name!r} is a {type(module.lora_variant[name]).__name__}")
    if type(down) is not nn.Linear or type(up) is not nn.Linear or up.bias is not None:
        raise NotFusable(f"its adapter {name!r} is more than two plain matrices")
    if type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training):
        raise NotFusable(f"its adapter {name!r} is in training mode, with dropout")
    return Adapter(down, up, float(module.scaling[name]))
