"""The launches of the short convolution and of the gated delta rule."""

from typing import Any

from torch import Tensor
from triton import cdiv

from crg_kernels.ops.recurrent import Convolution, DeltaNet
from crg_kernels.ops.triton import recurrent
from crg_kernels.ops.triton.launcher import ALL_REGISTERS, Launcher, optional_view, view

_CHANNEL_BLOCK = 512
_STATE_COLUMNS = 32


class RecurrentLaunches(Launcher):
    def convolve(self, layer: Convolution, places: Tensor, x: Tensor, out: Tensor) -> None:
        self._convolve(layer, places, x, None, out)

    def convolve_backward(
        self, layer: Convolution, places: Tensor, x: Tensor, grad: Tensor, out: Tensor
    ) -> None:
        self._convolve(layer, places, x, grad, out)

    def delta_rule(
        self, layer: DeltaNet, places: Tensor, qkv: Tensor, a: Tensor, b: Tensor, out: Tensor
    ) -> None:
        args = *map(view, (places, qkv, a, b, out)), _query_scale(layer)
        self._on_states(
            recurrent.delta_rule, _by_columns(layer, len(qkv)), layer, *args, BLOCK=_STATE_COLUMNS
        )

    def delta_rule_backward(
        self,
        layer: DeltaNet,
        places: Tensor,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        grad: Tensor,
        d_qkv: Tensor,
        d_a: Tensor,
        d_b: Tensor,
    ) -> None:
        args = *map(view, (places, qkv, a, b, grad, d_qkv, d_a, d_b)), _query_scale(layer)
        self._on_states(recurrent.delta_rule_backward, (len(qkv), layer.key_heads), layer, *args, num_warps=8)

    def delta_rule_advance(self, layer: DeltaNet, ends: Tensor) -> None:
        grid = _by_columns(layer, len(ends))
        self._on_states(recurrent.delta_rule_advance, grid, layer, ends, BLOCK=_STATE_COLUMNS)

    def _convolve(
        self, layer: Convolution, places: Tensor, x: Tensor, grad: Tensor | None, out: Tensor
    ) -> None:
        channels, taps = layer.weight.shape
        args = view(layer.past), view(layer.weight), layer.bias, *map(optional_view, (places, x, grad, out))
        meta = {"CHANNELS": channels, "TAPS": taps, "SILU": layer.silu}
        grid = len(x), cdiv(channels, _CHANNEL_BLOCK)
        self.launch(
            recurrent.convolve, grid, x.device, *args, layer.past.shape[1], BLOCK=_CHANNEL_BLOCK, **meta
        )

    def _on_states(
        self, kernel: Any, grid: tuple[int, ...], layer: DeltaNet, *args: Any, **meta: Any
    ) -> None:
        _, heads, key_size, value_size = layer.state.shape
        shape = heads, layer.key_heads, key_size, value_size
        net = *map(view, layer), layer.past_qkv.shape[1]
        self.launch(kernel, grid, layer.state.device, net, *args, SHAPE=shape, **meta, **ALL_REGISTERS)


def _by_columns(layer: DeltaNet, rows: int) -> tuple[int, int, int]:
    _, heads, _, value_size = layer.state.shape
    return rows, heads, cdiv(value_size, _STATE_COLUMNS)


def _query_scale(layer: DeltaNet) -> float:
    return layer.state.shape[2] ** -0.5
