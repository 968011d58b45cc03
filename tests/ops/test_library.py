"""The public ops, and their registration with torch.library."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from crg_kernels import ops
from crg_kernels.errors import InputError
from tests.ops import attention_cases as cases
from tests.ops.attention_cases import AttentionCase

CPU = torch.device("cpu")
SMALL = AttentionCase(group=2, size=16, length=12, kinds="padded", window=9, softcap=3.0)
DIFFERENTIABLE = ("q", "k", "v", "gates")


def inputs(device=CPU, dtype=torch.float32):
    return cases.attention_case(SMALL, device, dtype)[:2]


def with_leaves(a):
    leaves = {name: getattr(a, name).clone().requires_grad_() for name in DIFFERENTIABLE}
    return a._replace(**leaves), tuple(leaves.values())


def public_outputs(a, grad, backend):
    split, out = ops.split_routes(a, backend), ops.gated_attention(a, backend)
    gradients = ops.route_effects(a, split, grad, backend)
    return {"out": out, "out_alone": out, **split._asdict(), **gradients._asdict()}


def test_the_public_ops_are_accurate(named):
    a, grad = inputs(named.device)
    cases.assert_attention_accurate(a, grad, public_outputs(a, grad, named.kernels.name))


def test_autograd_gives_what_route_effects_gives(named):
    (a, grad), backend = inputs(named.device), named.kernels.name
    expected = ops.route_effects(a, ops.split_routes(a, backend), grad, backend)
    a, leaves = with_leaves(a)
    dq, dk, dv, effects = torch.autograd.grad(ops.gated_attention(a, backend), leaves, grad)
    torch.testing.assert_close((effects, dq, dk, dv), tuple(expected), rtol=0, atol=0)


def test_opcheck(cpu):
    a, grad = inputs()
    a = a._replace(keys=a.keys.nan_to_num(), values=a.values.nan_to_num())  # opcheck compares inputs with ==.
    forward = torch.library.opcheck(torch.ops.crg.attention, (*with_leaves(a)[0], "cpu"))
    backward = torch.library.opcheck(
        torch.ops.crg.attention_backward, (grad, *ops.split_routes(a), *a, "cpu")
    )
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}


def test_gradcheck():
    a, _ = inputs(dtype=torch.float64)
    a, leaves = with_leaves(a._replace(gates=a.gates.double()))

    def function(*leaves):
        changed = a._replace(**dict(zip(DIFFERENTIABLE, leaves, strict=True)))
        return ops.gated_attention(changed), ops.split_routes(changed).routes

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)


def test_compiles_to_one_graph():
    a, grad = inputs()
    a, leaves = with_leaves(a)

    def step(a):
        checked = ops.attention_inputs(*a[:6], span=a.span, gates=a.gates, window=a.window, softcap=a.softcap)
        return public_outputs(checked, grad, "auto")

    expected, got = step(a), torch.compile(step, fullgraph=True, backend="aot_eager")(a)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    gradients = [torch.autograd.grad(x["out"], leaves, grad) for x in (got, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["fake", "meta"])
def test_tensors_without_data_get_the_real_shapes(kind):
    a, grad = inputs(dtype=torch.bfloat16)
    empty = FakeTensorMode().from_tensor if kind == "fake" else lambda x: x.to("meta")
    got = public_outputs(ops.Attention(*map(empty, a[:8]), *a[8:]), empty(grad), "auto")
    for name, real in public_outputs(a, grad, "auto").items():
        assert (got[name].shape, got[name].stride(), got[name].dtype) == (
            real.shape,
            real.stride(),
            real.dtype,
        )


def test_autocast_changes_nothing():
    a, grad = inputs()
    expected = public_outputs(a, grad, "torch")
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(public_outputs(a, grad, "torch"), expected, rtol=0, atol=0)


def test_the_defaults_are_ordinary_attention(named):
    a, _, _ = cases.attention_case(
        AttentionCase(rows=1, length=12, spans="whole"), named.device, torch.float32
    )
    transposed = a.keys.mT.contiguous().mT
    checked = ops.attention_inputs(a.q, a.k, a.v, transposed, a.values, a.kinds.bool())
    keys, values = (torch.cat([x, own.transpose(1, 2)], 2) for x, own in ((a.keys, a.k), (a.values, a.v)))
    expected = torch.nn.functional.scaled_dot_product_attention(
        a.q.transpose(1, 2), keys, values, enable_gqa=True
    )
    torch.testing.assert_close(ops.gated_attention(checked, named.kernels.name), expected.transpose(1, 2))


def test_an_int64_span_does_not_wrap():
    a, _ = inputs()
    span = torch.tensor([[[-(2**40), 2**40], [3, 2**32 + 1]]])
    assert ops.attention_inputs(*a[:6], span=span).span.tolist() == [[[0, 12], [3, 12]]]


BAD_INPUTS = {
    "q must be": lambda a: {"q": a.q[0]},
    "cannot be grouped": lambda a: {"keys": a.keys.expand(1, 3, -1, -1)},
    "k must be": lambda a: {"k": a.k.half()},
    "v must be": lambda a: {"v": a.v[:, :1]},
    "values must be": lambda a: {"values": a.values.to("meta")},
    "visual must be": lambda a: {"visual": a.kinds.long()},
    "span must be": lambda a: {"span": a.span.float()},
    "gates must be": lambda a: {"gates": a.gates[..., 0]},
    "got 0 and None": lambda a: {"window": 0},
    "got None and nan": lambda a: {"softcap": float("nan")},
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_inputs_are_refused(message):
    a, _ = inputs()
    good = dict(zip(("q", "k", "v", "keys", "values", "visual"), a, strict=False))
    with pytest.raises(InputError, match=message):
        ops.attention_inputs(**good | BAD_INPUTS[message](a))


def test_a_gradient_unlike_q_is_refused():
    a, grad = inputs()
    with pytest.raises(InputError, match="grad must be like q"):
        ops.route_effects(a, ops.split_routes(a), grad.half())


def test_a_cache_that_wants_a_gradient_is_refused():
    a, _ = inputs()
    with pytest.raises(InputError, match="cache is a constant"):
        ops.gated_attention(a._replace(keys=a.keys.requires_grad_()))
