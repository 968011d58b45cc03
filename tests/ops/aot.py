"""Compiles the Triton backend's own launches for a GPU that is absent, and reports what each one needs.

`python -m tests.ops.aot '<JSON list of jobs>'` prints JSON. TRITON_INTERPRET must be unset.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from crg_kernels.ops.contract import Attention
from crg_kernels.ops.recurrent import Convolution, DeltaNet
from crg_kernels.ops.triton import TritonKernels
from crg_kernels.ops.triton.launcher import Card
from tests.ops.harness import Tensors
from tests.ops.row_cases import quantised_weights

# T4, A100, RTX 3090, RTX 4090, H100, B200 and RTX 5090.
CARDS = {
    capability: Card(processors, 1024 * shared, capability)
    for capability, processors, shared in [
        (75, 40, 64),
        (80, 108, 164),
        (86, 82, 100),
        (89, 128, 100),
        (90, 132, 228),
        (100, 148, 228),
        (120, 170, 100),
    ]
}


class AbsentDriver:
    """As much of a driver as Triton needs to compile. It keeps its kernels per device, so a card is one."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class Compiler(TritonKernels):
    """Compiles instead of launching, through Triton's own specialisation of the arguments."""

    def __init__(self, capability):
        triton.runtime.driver.set_active(AbsentDriver(capability))
        self.capability = capability
        self.compiled = {}

    def card(self, device):
        return CARDS[self.capability]

    def launch(self, kernel, grid, device, *args, **meta):
        compiled = kernel.warmup(*args, grid=grid, **meta)
        self.compiled[compiled.hash] = compiled


def attention(kernels, dtype, size, heads, kv_heads, rows, softcap=0.0, lengths=(1024,), indexed=False):
    sequences = torch.empty(1, dtype=torch.int32) if indexed else None
    q, grad, out = torch.empty(3, 1, rows, heads, size, dtype=dtype)
    k, v = torch.empty(2, 1, rows, kv_heads, size, dtype=dtype)
    gates, stats, effects = (torch.empty(2, rows, heads, 2)[:1] for _ in range(3))
    routes, span = torch.empty(1, rows, heads, 2, size), torch.empty(1, rows, 2, dtype=torch.int32)
    for length in lengths:
        keys, values = torch.empty(2, 1, kv_heads, length, size, dtype=dtype)
        kinds = torch.empty(1, 2 * length, dtype=torch.int8)[:, length:]
        a = Attention(q, k, v, keys, values, kinds, span, gates, 0.1, length // 2, softcap)
        kernels.attention(a, out, None, None, sequences)
        kernels.attention(a, out, routes, stats, sequences)
        kernels.attention_backward(a, grad, routes, stats, effects, out, k, v, sequences)


def rowwise(kernels, dtype, width, size):
    x, y, out = torch.empty(3, 2, width, dtype=dtype)
    kernels.rms_norm(x, y[0], 1e-6, out)
    kernels.rms_norm_backward(y, x, y[0], 1e-6, out, accumulate=True)
    kernels.rope(x, *torch.empty(2, 2, size // 2))
    kernels.swiglu(x, y, out)
    kernels.swiglu_backward(out, x, y, x, y)
    kernels.geglu(x, y, out)
    kernels.geglu_backward(out, x, y, x, y)
    kernels.scale(x, 0.5, out, accumulate=True)
    entries, cache = torch.empty(2, 2, size, dtype=dtype), torch.empty(1, 2, 16, size, dtype=dtype)
    kernels.rms_norm(x, y[0], 1e-6, out, added_before=y)
    kernels.rms_norm(x, y[0], 1e-6, out, added_after=y)
    angles, places = torch.empty(2, 2, size // 2), torch.empty(2, 2, dtype=torch.int32)
    kernels.rope_and_store(x[:, : 14 * size], entries, entries, *angles, cache, cache, *places)
    kernels.store_entries(entries, entries, cache, cache, *torch.empty(2, 2, dtype=torch.int32))


def quantised(kernels, dtype, width):
    int8, _, plain, _, nested, _ = quantised_weights(Tensors("cpu", dtype), dtype, width, width)
    for rows in (2, 16):
        x, out = torch.empty(2, rows, width, dtype=dtype)
        for weight in (int8, plain, nested):
            kernels.linear(x, weight, out, residual=x)
            kernels.linear_backward(x, weight, out)


def experts(kernels, dtype, rows):
    """At the sizes of Qwen3-VL-30B-A3B."""
    scores, weights = torch.empty(rows, 128, dtype=dtype), torch.empty(rows, 8, dtype=dtype)
    chosen = torch.empty(rows, 8, dtype=torch.int32)
    kernels.choose_experts(scores, scores[0], chosen, weights)
    kernels.choose_experts_backward(weights, scores, None, chosen, scores)
    hidden, inner = torch.empty(rows, 1, 2048, dtype=dtype), torch.empty(rows, 8, 768, dtype=dtype)
    for x, out in ((hidden, inner), (inner, hidden)):
        weight = torch.empty(2, out.shape[2], x.shape[2], dtype=dtype)
        kernels.expert_linear(x, weight, chosen, out)
        kernels.expert_linear_backward(out, weight, chosen, x, accumulate=True)
    kernels.multiply_backward(inner.flatten(1), weights, inner.flatten(1), weights, inner.flatten(1))


def recurrent(kernels, dtype):
    """At the sizes of Qwen3.5-9B."""
    qkv, gates, out = (torch.empty(2, width, dtype=dtype) for width in (8192, 32, 4096))
    past_qkv, past_gates = (torch.empty(2, 16, width, dtype=dtype) for width in (8192, 32))
    places, starts = torch.empty(2, 2, dtype=torch.int32), torch.empty(2, dtype=torch.int32)
    convolution = Convolution(past_qkv, torch.empty(8192, 4, dtype=dtype), None, silu=True)
    kernels.convolve(convolution, places, qkv, qkv)
    kernels.convolve_backward(convolution, places, qkv, qkv, qkv)
    net = DeltaNet(torch.empty(2, 32, 128, 128), starts, past_qkv, past_gates, past_gates, *gates)
    kernels.delta_rule(net, places, qkv, gates, gates, out)
    kernels.delta_rule_backward(net, places, qkv, gates, gates, out, qkv, gates, gates)
    kernels.delta_rule_advance(net, starts)
    kernels.copy_columns(qkv.view(2, 16, 512), 256, out.view(2, 16, 256))
    kernels.multiply(out, out, out, sigmoid=True)


def resources(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL|SHARED):(\d+)", usage)}
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "shared": kernel.metadata.shared + used["SHARED"],
        "pipelined": "cp.async" in ptx,
        "tensor_cores": "mma." in ptx,
    }


def run(capability, op, dtype, **shape):
    compiler = Compiler(capability)
    jobs = {"attention": attention, "rowwise": rowwise, "quantised": quantised}
    jobs |= {"experts": experts, "recurrent": recurrent}
    jobs[op](compiler, getattr(torch, dtype), **shape)
    return [resources(kernel) for kernel in compiler.compiled.values()]


if __name__ == "__main__":
    print(json.dumps([run(**job) for job in json.loads(sys.argv[1])]))
