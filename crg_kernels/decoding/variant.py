"""How a baseline or a control departs from CRG inside the decoding loop."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from crg_kernels.ops import Attention


class Variant(NamedTuple):
    gates: Callable[[int], Tensor] | None = None  # A step's g_txt [B, layer, head], whatever the effects.
    attend: Callable[[int, Attention], Tensor] | None = None  # A layer's attention, given the layer's index.
