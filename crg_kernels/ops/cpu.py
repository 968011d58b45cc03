"""The C++ backend."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

import crg_kernels._C as _C
from crg_kernels.errors import BackendError
from crg_kernels.ops.contract import Attention, Kernels
from crg_kernels.ops.graphs import GraphMemory
from crg_kernels.ops.recurrent import Convolution, DeltaNet
from crg_kernels.ops.weights import FourBitWeight, Int8Weight, RepackedWeight, Weight

INSTRUCTION_SETS: list[str] = _C.instruction_sets()  # Those that this processor runs, fastest first.


class CpuKernels(Kernels):
    """Runs each kernel at once or, given a `program`, appends it there.

    A row's result never depends on which other rows share the call.
    """

    name = "cpu"

    def __init__(self, instruction_set: str = INSTRUCTION_SETS[0], program: Any = None) -> None:
        self.instruction_set = instruction_set
        self._program = program

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def capture(
        self, region: Callable[[Kernels], None], device: torch.device, memory: GraphMemory | None = None
    ) -> Callable[[], None]:
        program = _C.Program(self.instruction_set)
        region(cast(Kernels, _OwnKernelsOnly(CpuKernels(self.instruction_set, program))))
        return lambda: program.run(torch.get_num_threads())

    def _launch(self, kernel: str, tensors: tuple[Tensor | None, ...], *scalars: float) -> None:
        capsules = [None if tensor is None else to_dlpack(tensor) for tensor in tensors]
        if self._program is None:
            _C.run(self.instruction_set, torch.get_num_threads(), kernel, capsules, scalars)
        else:
            self._program.append(kernel, capsules, scalars)

    def _launch_attention(self, kernel: str, a: Attention, others: tuple[Tensor | None, ...]) -> None:
        inputs = (a.q, a.k, a.v, a.keys, a.values, a.kinds, a.span, a.gates)
        self._launch(kernel, inputs + others, a.scale, a.window, a.softcap)

    def attention(
        self,
        a: Attention,
        out: Tensor | None,
        routes: Tensor | None,
        stats: Tensor | None,
        sequences: Tensor | None = None,
    ) -> None:
        self._launch_attention("attention", a, (sequences, out, routes, stats))

    def attention_backward(
        self,
        a: Attention,
        grad: Tensor,
        routes: Tensor,
        stats: Tensor,
        effects: Tensor,
        dq: Tensor,
        dk: Tensor,
        dv: Tensor,
        sequences: Tensor | None = None,
    ) -> None:
        self._launch_attention("attention_backward", a, (sequences, grad, routes, stats, effects, dq, dk, dv))

    def full_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, out: Tensor) -> None:
        self._launch("full_attention", (q, k, v, out), scale)

    def store_entries(
        self, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, seats: Tensor, positions: Tensor
    ) -> None:
        self._launch("store_entries", (k, v, keys, values, seats, positions))

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        kernel, tensors = _linear_kernel(weight)
        may_round = [weight.dtype.itemsize == 2] if isinstance(weight, Int8Weight | FourBitWeight) else []
        self._launch(kernel, (x, out, bias, residual, *tensors), *may_round)

    def linear_backward(self, grad: Tensor, weight: Weight, out: Tensor, accumulate: bool = False) -> None:
        kernel, tensors = _linear_kernel(weight)
        self._launch(f"{kernel}_backward", (grad, out, *tensors), accumulate)

    def scale(self, x: Tensor, factor: float, out: Tensor, accumulate: bool = False) -> None:
        self._launch("scale", (x, out), factor, accumulate)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, offset: float = 0.0) -> None:
        self._launch("rms_norm", (x, weight, out), eps, offset)

    def rms_norm_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        accumulate: bool = False,
        offset: float = 0.0,
    ) -> None:
        self._launch("rms_norm_backward", (x, weight, out, grad), eps, accumulate, offset)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False, head_size: int = 0) -> None:
        runs = x.unflatten(1, (-1, head_size))[..., : 2 * cos.shape[1]] if head_size else x[:, None]
        self._launch("rope", (runs, cos, sin), inverse)

    def copy_columns(self, x: Tensor, offset: int, out: Tensor, accumulate: bool = False) -> None:
        self._launch("copy_columns", (x, out), offset, accumulate)

    def multiply(self, gate: Tensor, x: Tensor, out: Tensor, sigmoid: bool = False) -> None:
        self._launch("multiply", (gate, x, out), sigmoid)

    def multiply_backward(
        self, grad: Tensor, gate: Tensor, x: Tensor, d_gate: Tensor, dx: Tensor, sigmoid: bool = False
    ) -> None:
        self._launch("multiply_backward", (grad, gate, x, d_gate, dx), sigmoid)

    def swiglu(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        self._launch("swiglu", (gate, up, out))

    def swiglu_backward(self, grad: Tensor, gate: Tensor, up: Tensor, d_gate: Tensor, d_up: Tensor) -> None:
        self._launch("swiglu_backward", (grad, gate, up, d_gate, d_up))

    def geglu(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        self._launch("geglu", (gate, up, out))

    def geglu_backward(self, grad: Tensor, gate: Tensor, up: Tensor, d_gate: Tensor, d_up: Tensor) -> None:
        self._launch("geglu_backward", (grad, gate, up, d_gate, d_up))

    def choose_experts(self, scores: Tensor, scales: Tensor | None, chosen: Tensor, weights: Tensor) -> None:
        self._launch("choose_experts", (scores, scales, chosen, weights))

    def choose_experts_backward(
        self, grad: Tensor, scores: Tensor, scales: Tensor | None, chosen: Tensor, out: Tensor
    ) -> None:
        self._launch("choose_experts_backward", (grad, scores, scales, chosen, out))

    def expert_linear(self, x: Tensor, weight: Tensor, chosen: Tensor, out: Tensor) -> None:
        self._launch("expert_linear", (x, weight, chosen, out))

    def expert_linear_backward(
        self, grad: Tensor, weight: Tensor, chosen: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        self._launch("expert_linear_backward", (grad, weight, chosen, out), accumulate)

    def convolve(self, layer: Convolution, places: Tensor, x: Tensor, out: Tensor) -> None:
        self._launch("convolve", (layer.past, layer.weight, layer.bias, places, x, out), layer.silu)

    def convolve_backward(
        self, layer: Convolution, places: Tensor, x: Tensor, grad: Tensor, out: Tensor
    ) -> None:
        tensors = layer.past, layer.weight, layer.bias, places, x, out, grad
        self._launch("convolve_backward", tensors, layer.silu)

    def delta_rule(
        self, layer: DeltaNet, places: Tensor, qkv: Tensor, a: Tensor, b: Tensor, out: Tensor
    ) -> None:
        self._launch("delta_rule", (*layer, places, qkv, a, b, out))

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
        self._launch("delta_rule_backward", (*layer, places, qkv, a, b, grad, d_qkv, d_a, d_b))

    def delta_rule_advance(self, layer: DeltaNet, ends: Tensor) -> None:
        self._launch("delta_rule_advance", (*layer, ends))

    def copy_positions(self, positions: Tensor, out: Tensor) -> None:
        self._launch("copy_positions", (positions, out))


def _linear_kernel(weight: Weight) -> tuple[str, tuple[Tensor | None, ...]]:
    """The kernel for this kind of weight, and the weight's tensors as it takes them."""
    match weight:
        case Int8Weight(levels, absmax):
            return "int8_linear", (levels, absmax)
        case RepackedWeight():
            return "repacked_linear", weight
        case FourBitWeight(levels, code, absmax, nested):
            scales = (None, absmax, *nested) if nested else (absmax, None, None, None, None)
            return "four_bit_linear", (levels, code, *scales)
    return "linear", (weight,)


class _OwnKernelsOnly:
    """The kernels of a capture. One inherited from torch would run at once, and never in the replay."""

    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Any:
        if name not in vars(CpuKernels):
            raise BackendError(f"The cpu backend has no {name} kernel. Use backend='torch'.")
        return getattr(self._kernels, name)
