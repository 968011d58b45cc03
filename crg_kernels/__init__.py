"""Causal Route Gating for vision-language models in transformers."""

from crg_kernels import ops, reference
from crg_kernels.config import CRGConfig
from crg_kernels.decoding.transcript import Routes
from crg_kernels.errors import (
    BackendError,
    CRGError,
    CRGWarning,
    InputError,
    NumericalError,
    UnsupportedError,
)
from crg_kernels.explain.calibration import Calibration
from crg_kernels.explain.exact import exact_effects
from crg_kernels.explain.inspection import inspect
from crg_kernels.explain.scores import grounding, words
from crg_kernels.explain.trace import Trace
from crg_kernels.explain.words import Reading, Word
from crg_kernels.hf.attention import RouteAttention
from crg_kernels.hf.effects import Effects, effects
from crg_kernels.hf.manual import gated
from crg_kernels.hf.switch import config_of, custom_generate, disable, enable
from crg_kernels.methods import PAI, VCD, Method, Position, RandomHeads, RouteContrast, RouteGating

__version__ = "0.2.0"
__all__ = [
    "PAI",
    "VCD",
    "BackendError",
    "CRGConfig",
    "CRGError",
    "CRGWarning",
    "Calibration",
    "Effects",
    "InputError",
    "Method",
    "NumericalError",
    "Position",
    "RandomHeads",
    "Reading",
    "RouteAttention",
    "RouteContrast",
    "RouteGating",
    "Routes",
    "Trace",
    "UnsupportedError",
    "Word",
    "config_of",
    "custom_generate",
    "disable",
    "effects",
    "enable",
    "exact_effects",
    "gated",
    "grounding",
    "inspect",
    "ops",
    "reference",
    "words",
]
