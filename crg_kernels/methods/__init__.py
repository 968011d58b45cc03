"""Ways of decoding, one to a file. docs/extending.md says how to write another."""

from crg_kernels.methods.base import Method, Position, Ungated
from crg_kernels.methods.contrast import RouteContrast
from crg_kernels.methods.gating import RouteGating
from crg_kernels.methods.pai import PAI
from crg_kernels.methods.random_heads import RandomHeads
from crg_kernels.methods.vcd import VCD
from crg_kernels.methods.verify import Verify

__all__ = [
    "PAI",
    "VCD",
    "Method",
    "Position",
    "RandomHeads",
    "RouteContrast",
    "RouteGating",
    "Ungated",
    "Verify",
]
