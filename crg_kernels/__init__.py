"""Causal Route Gating for vision-language models in transformers."""

from crg_kernels import ops, reference
from crg_kernels.config import CRGConfig
from crg_kernels.errors import (
    BackendError,
    CRGError,
    CRGWarning,
    InputError,
    NumericalError,
    UnsupportedError,
)
from crg_kernels.generation.transcript import Routes
from crg_kernels.integration.attention import RouteAttention
from crg_kernels.integration.effects import Effects, effects
from crg_kernels.integration.manual import gated
from crg_kernels.integration.switch import config_of, custom_generate, disable, enable

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "CRGConfig",
    "CRGError",
    "CRGWarning",
    "Effects",
    "InputError",
    "NumericalError",
    "RouteAttention",
    "Routes",
    "UnsupportedError",
    "config_of",
    "custom_generate",
    "disable",
    "effects",
    "enable",
    "gated",
    "ops",
    "reference",
]
