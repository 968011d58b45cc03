"""The bodies of the tests of linear layers, RMS norm, RoPE and the elementwise kernels."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from crg_kernels.ops.weights import FourBitWeight, Int8Weight, NestedAbsmax, RepackedWeight
from tests.ops import reference
from tests.ops.expert_cases import EXPERT_CHECKS
from tests.ops.harness import Tensors, compare
from tests.ops.recurrent_cases import RECURRENT_CHECKS


@dataclass(frozen=True)
class RowCase:
    """Activations are [rows, groups * width]."""

    rows: int = 3
    groups: int = 2
    width: int = 96
    strided: bool = False
    fp32_activations: bool = False  # Even with 16-bit weights.
    seed: int = 0

    def makers(self, target, dtype):
        """Of activations, and of weights."""
        activations = torch.float32 if self.fp32_activations else dtype
        return tuple(
            Tensors(target.device, each, 2 * self.seed + i, self.strided)
            for i, each in enumerate((activations, dtype))
        )

    @property
    def shape(self):
        return self.rows, self.groups * self.width


def check_linear(target, dtype, case):
    make, weights = case.makers(target, dtype)
    features = 37 * case.groups
    x, residual = make.normal(case.rows, case.width), make.normal(case.rows, features)
    weight, bias = weights.normal(features, case.width, std=case.width**-0.5), weights.normal(features)
    for extras in ({}, {"bias": bias}, {"residual": residual}, {"bias": bias, "residual": residual}):
        out = make.nan(case.rows, features)
        target.kernels.linear(x, weight, out, **extras)

        def function(x, weight, *rest, names=tuple(extras)):
            return reference.linear(x, weight, **dict(zip(names, rest, strict=True)))

        compare("linear", out, function, x, weight, *extras.values())

    out, total = make.nan(*x.shape), make.holding(x)
    target.kernels.linear_backward(residual, weight, out)
    target.kernels.linear_backward(residual, weight, total, accumulate=True)
    compare("linear_backward", out, torch.matmul, residual, weight)
    compare("linear_backward +=", total, lambda grad, weight, x: grad @ weight + x, residual, weight, x)
    make.assert_margins_untouched()


def quantised_weights(make, dtype, rows, columns):
    """One of each kind, with that many columns rounded up to whole blocks."""

    def levels(*shape):
        return make.integers(0, 255, *shape).to(make.device, torch.uint8)

    def sizes(*shape):
        return (0.1 * torch.rand(shape, generator=make.generator) + 0.01).to(make.device)

    def blocks(size):
        return -(-columns // size)

    code = torch.linspace(-1, 1, 16, device=make.device) ** 3
    runs = -(-rows * blocks(128) // 256)
    nested = NestedAbsmax(10 * sizes(256), sizes(runs), sizes(1))
    panels = -(-rows // 32)
    return [
        Int8Weight(levels(rows, columns).view(torch.int8), sizes(rows), dtype),
        Int8Weight(levels(rows, 64 * blocks(64)).view(torch.int8), sizes(rows), dtype),
        FourBitWeight(levels(rows, blocks(64), 32), code, sizes(rows, blocks(64)), None, dtype),
        FourBitWeight(levels(rows, blocks(32), 16), code, sizes(rows, blocks(32)), None, dtype),
        FourBitWeight(levels(rows, blocks(128), 64), code, levels(rows, blocks(128)), nested, dtype),
        RepackedWeight(levels(panels, blocks(64), 32, 32), code, sizes(blocks(64), 32 * panels).bfloat16()),
    ]


def check_quantised_linear(target, dtype, case):
    """tests/runtime holds `dense` to bitsandbytes' own dequantisation."""
    make, weights = case.makers(target, dtype)
    for weight in quantised_weights(weights, dtype, 37 * case.groups, case.width):
        (features, width), name = weight.shape, type(weight).__name__
        x, residual, bias = (
            make.normal(case.rows, width),
            make.normal(case.rows, features),
            weights.normal(features),
        )
        out, total = make.nan(case.rows, features), make.holding(x)
        target.kernels.linear(x, weight, out, bias, residual)
        target.kernels.linear_backward(residual, weight, total, accumulate=True)
        compare(name, out.to(dtype), reference.linear, x, weight.dense(), bias, residual)
        compare(
            f"{name} backward", total, lambda x, *rest: torch.addmm(x, *rest), x, residual, weight.dense()
        )
    make.assert_margins_untouched()


def check_full_attention(target, dtype, case):
    make = Tensors(target.device, dtype, case.seed, case.strided)
    size = min(case.width, 72)
    q, out = make.normal(2, case.groups, 23 * case.rows, size), make.nan(2, case.groups, 23 * case.rows, size)
    k, v = (make.normal(2, case.groups, 67 * case.rows - 66 + case.groups, size) for _ in range(2))
    target.kernels.full_attention(q, k, v, 0.3, out)
    compare("full_attention", out, lambda q, k, v: (0.3 * (q @ k.mT)).softmax(-1) @ v, q, k, v)
    make.assert_margins_untouched()


def check_store_entries(target, dtype, case):
    make, weights = case.makers(target, dtype)
    new = [make.normal(case.rows, case.groups, case.width) for _ in range(2)]
    seats = make.integers(0, 1, case.rows).to(target.device, torch.int32)
    rows = torch.arange(case.rows, dtype=torch.int32, device=target.device)
    for positions in (rows.where(rows % 2 == 1, -1), rows.flip(0), -1 - rows):
        caches = [weights.normal(2, case.groups, case.rows, case.width) for _ in range(2)]
        expected = [cache.clone() for cache in caches]
        target.kernels.store_entries(*new, *caches, seats, positions)
        for entries, cache, got in zip(new, expected, caches, strict=True):
            for entry, seat, position in zip(entries, seats, positions, strict=True):
                if position >= 0:
                    cache[seat, :, position] = entry
            assert torch.equal(got, cache)
    weights.assert_margins_untouched()


def check_rms_norm(target, dtype, case):
    make, weights = case.makers(target, dtype)
    x, grad, start = (make.normal(*case.shape) for _ in range(3))
    weight, eps = weights.normal(case.width), 0.01

    def backward(grad, x, weight, start=0):
        return reference.gradient(lambda x: reference.rms_norm(x, weight, eps), grad, x) + start

    out, dx, in_place, total = make.nan(*x.shape), make.nan(*x.shape), make.holding(grad), make.holding(start)
    target.kernels.rms_norm(x, weight, eps, out)
    target.kernels.rms_norm_backward(grad, x, weight, eps, dx)
    target.kernels.rms_norm_backward(in_place, x, weight, eps, in_place)
    target.kernels.rms_norm_backward(grad, x, weight, eps, total, accumulate=True)
    compare("rms_norm", out, lambda *inputs: reference.rms_norm(*inputs, eps), x, weight)
    compare("rms_norm_backward", dx, backward, grad, x, weight)
    compare("rms_norm_backward +=", total, backward, grad, x, weight, start)
    assert torch.equal(in_place, dx)

    target.kernels.rms_norm(x, weight, eps, out, offset=1.0)
    target.kernels.rms_norm_backward(grad, x, weight, eps, dx, offset=1.0)
    compare(
        "rms_norm with an offset", out, lambda x, weight: reference.rms_norm(x, 1 + weight, eps), x, weight
    )
    compare("its backward", dx, lambda grad, x, weight: backward(grad, x, 1 + weight), grad, x, weight)
    make.assert_margins_untouched()


def check_rope(target, dtype, case):
    make, _ = case.makers(target, dtype)
    x = make.normal(case.rows, case.groups * 2 * case.width)
    angles = make.normal(case.rows, case.width, std=3.0).float()
    cos, sin = make.holding(angles.cos(), torch.float32), make.holding(angles.sin(), torch.float32)

    def backward(grad, cos, sin):
        return reference.gradient(lambda x: reference.rope(x, cos, sin), grad, grad)

    for inverse, function in ((False, reference.rope), (True, backward)):
        rotated = make.holding(x)
        target.kernels.rope(rotated, cos, sin, inverse)
        compare("rope", rotated, function, x, cos, sin)

    heads = make.normal(case.rows, case.groups * (2 * case.width + 5))
    expected = heads.clone().view(case.rows, case.groups, -1)
    heads.view(*expected.shape)[..., :-5] = x.view(case.rows, case.groups, -1)
    expected[..., :-5] = rotated.view(case.rows, case.groups, -1)
    target.kernels.rope(heads, cos, sin, inverse=True, head_size=expected.shape[2])
    assert torch.equal(heads, expected.flatten(1))
    make.assert_margins_untouched()


def check_scale(target, dtype, case):
    make, _ = case.makers(target, dtype)
    x, start = make.normal(*case.shape), make.normal(*case.shape)
    out, total = make.nan(*case.shape), make.holding(start)
    target.kernels.scale(x, 0.75, out)
    target.kernels.scale(x, 0.75, total, accumulate=True)
    compare("scale", out, lambda x: 0.75 * x, x)
    compare("scale +=", total, lambda x, start: 0.75 * x + start, x, start)
    make.assert_margins_untouched()


def check_copy_columns(target, dtype, case):
    make, _ = case.makers(target, dtype)
    x, grad = (
        make.normal(case.rows, case.groups, case.width + 5),
        make.normal(case.rows, case.groups, case.width),
    )
    out, dx, total = make.nan(*grad.shape), make.nan(*x.shape), make.holding(x)
    target.kernels.copy_columns(x, 3, out)
    target.kernels.copy_columns(grad, -3, dx)
    target.kernels.copy_columns(grad, -3, total, accumulate=True)
    assert torch.equal(out, x[..., 3:-2])
    assert torch.equal(dx, reference.gradient(lambda x: x[..., 3:-2], grad, x))
    assert torch.equal(total, x + dx)
    make.assert_margins_untouched()


def check_multiply(target, dtype, case):
    make, _ = case.makers(target, dtype)
    x, grad = make.normal(*case.shape), make.normal(*case.shape)
    for groups, sigmoid in product((case.groups, x.shape[1]), (False, True)):
        gate, function = make.normal(case.rows, groups, std=2.0), partial(reference.multiply, sigmoid=sigmoid)

        def gate_gradient(grad, gate, x, function=function):
            return reference.gradient(lambda gate: function(gate, x), grad, gate)

        def x_gradient(grad, gate, x, function=function):
            return reference.gradient(partial(function, gate), grad, x)

        out, dx, d_gate = make.nan(*x.shape), make.nan(*x.shape), make.nan(*gate.shape)
        target.kernels.multiply(gate, x, out, sigmoid)
        target.kernels.multiply_backward(grad, gate, x, d_gate, dx, sigmoid)
        compare("multiply", out, function, gate, x)
        compare("d_gate", d_gate, gate_gradient, grad, gate, x, cancelled=(x.shape[1] / groups) ** 0.5)
        compare("dx", dx, x_gradient, grad, gate, x)
    make.assert_margins_untouched()


def _check_gated_activation(name, target, dtype, case):
    make, _ = case.makers(target, dtype)
    function = getattr(reference, name)

    def gate_gradient(grad, gate, up):
        return reference.gradient(lambda gate: function(gate, up), grad, gate)

    def up_gradient(grad, gate, up):
        return reference.gradient(lambda up: function(gate, up), grad, up)

    for std in (2.0, 200.0):  # exp(200) overflows fp32.
        gate, up, grad = make.normal(*case.shape, std=std), make.normal(*case.shape), make.normal(*case.shape)
        out, d_gate, d_up = (make.nan(*case.shape) for _ in range(3))
        getattr(target.kernels, name)(gate, up, out)
        getattr(target.kernels, f"{name}_backward")(grad, gate, up, d_gate, d_up)
        compare(name, out, function, gate, up)
        compare("d_gate", d_gate, gate_gradient, grad, gate, up)
        compare("d_up", d_up, up_gradient, grad, gate, up)
    make.assert_margins_untouched()


def check_swiglu(target, dtype, case):
    _check_gated_activation("swiglu", target, dtype, case)


def check_geglu(target, dtype, case):
    _check_gated_activation("geglu", target, dtype, case)


ROW_CHECKS = [
    check_linear,
    check_quantised_linear,
    check_full_attention,
    check_store_entries,
    check_rms_norm,
    check_rope,
    check_scale,
    check_swiglu,
    check_geglu,
]
ROW_CHECKS += [check_copy_columns, check_multiply, *EXPERT_CHECKS, *RECURRENT_CHECKS]
