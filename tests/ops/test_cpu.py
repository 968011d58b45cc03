"""What only the C++ backend promises."""

import gc

import pytest
import torch

from crg_kernels.errors import InputError
from crg_kernels.ops.recurrent import Convolution, DeltaNet
from tests.ops import attention_cases as cases
from tests.ops.attention_cases import AttentionCase
from tests.ops.harness import DTYPES, Tensors
from tests.ops.recurrent_cases import RING, delta_case
from tests.ops.row_cases import ROW_CHECKS, RowCase, quantised_weights

SUBSETS = [slice(0, 1), slice(8, 9), slice(2, 4), slice(1, 6), slice(0, 8)]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_attention_row_ignores_its_neighbours(cpu, dtype):
    case = AttentionCase(rows=9, kv_heads=2, group=3, size=80, length=500, kinds="padded", spans="ragged")
    a, grad, make = cases.attention_case(case, cpu.device, dtype)
    together = cases.attention_outputs(a, make)
    cases.run_attention(cpu.kernels, a, grad, together)
    for rows in SUBSETS:
        some = a._replace(**{name: getattr(a, name)[:, rows] for name in ("q", "k", "v", "span", "gates")})
        alone = cases.attention_outputs(some, make)
        cases.run_attention(cpu.kernels, some, grad[:, rows], alone)
        for name, x in alone.items():
            assert torch.equal(x, together[name][:, rows]), (name, rows)


def _block(kernels, x, angles, weight, norm):
    """Every row kernel once, each feeding the next. Returns all that they wrote."""
    normed, back, dx = x.new_zeros(3, *x.shape)
    projected, mixed, d_gate, d_up = x.new_zeros(4, len(x), len(weight))
    kernels.rms_norm(x, norm, 1e-6, normed)
    kernels.rope(normed, angles[0], angles[1])
    kernels.linear(normed, weight, projected)
    kernels.swiglu(projected, projected, mixed)
    kernels.swiglu_backward(mixed, projected, projected, d_gate, d_up)
    kernels.linear_backward(d_gate, weight, back)
    kernels.rms_norm_backward(back, x, norm, 1e-6, dx)
    return normed, projected, mixed, d_gate, d_up, back, dx


def _block_inputs(device, dtype):
    make = Tensors(device, dtype)
    x, angles = make.normal(9, 200, dtype=torch.float32), make.normal(2, 9, 20, dtype=torch.float32)
    return x, angles, make.normal(131, 200, std=0.1), make.normal(200)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_of_a_block_ignores_its_neighbours(cpu, dtype, threads, set_threads):
    set_threads(threads)
    x, angles, *weights = _block_inputs(cpu.device, dtype)
    together = _block(cpu.kernels, x, angles, *weights)
    for rows in SUBSETS:
        for alone, whole in zip(
            _block(cpu.kernels, x[rows], angles[:, rows], *weights), together, strict=True
        ):
            assert torch.equal(alone, whole[rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_of_a_quantised_product_ignores_its_neighbours(cpu, dtype, set_threads):
    set_threads(2)
    make = Tensors(cpu.device, torch.float32)

    def there_and_back(x, weight):
        out, back = make.nan(len(x), weight.shape[0]), make.nan(*x.shape)
        cpu.kernels.linear(x, weight, out)
        cpu.kernels.linear_backward(out, weight, back)
        return back

    for weight in quantised_weights(make, dtype, 131, 300):
        x = make.normal(10, weight.shape[1])
        x[9, 70] = torch.nan
        together = there_and_back(x, weight)
        assert together[9].isnan().all()
        for rows in SUBSETS:
            assert torch.equal(there_and_back(x[rows], weight), together[rows])


def test_a_quantised_weight_whose_parts_do_not_fit_is_refused(cpu):
    _, _, plain, _, nested, repacked = quantised_weights(
        Tensors(cpu.device, torch.float32), torch.float32, 320, 128
    )
    for weight in (
        plain._replace(code=plain.code[:8]),
        plain._replace(levels=plain.levels[..., :16]),
        nested._replace(nested=nested.nested._replace(absmax=nested.nested.absmax[:1])),
        repacked._replace(levels=repacked.levels[1:]),
    ):
        with pytest.raises(InputError, match="do not fit together"):
            cpu.kernels.linear(_zeros(1, 128), weight, _zeros(1, 320))


def _hybrid_block(kernels, dtype, rows):
    """These of 9 rows through the delta rule, a convolution and some experts, and back."""
    make = Tensors("cpu", dtype)
    net, places, inputs, grad = delta_case(make, make, 9, key_heads=2, group=2, key_size=20, value_size=33)
    convolution = Convolution(make.normal(2, RING, 132), make.normal(132, 4), None, silu=True)
    weight = make.normal(5, 70, 132, std=0.1)
    places, qkv, a, b, grad = (x[rows] for x in (places, *inputs, grad))
    count, chosen = len(grad), torch.zeros(len(grad), 3, dtype=torch.int32)
    mixed, convolved, d_mixed, d_convolved = torch.zeros(4, count, 132)
    weights, by_choice = torch.zeros(count, 3), torch.zeros(count, 3, 70)
    gradients = [torch.zeros(x.shape) for x in (qkv, a, b)]
    kernels.delta_rule(net, places, qkv, a, b, mixed)
    kernels.convolve(convolution, places, mixed, convolved)
    kernels.choose_experts(convolved[:, :5], None, chosen, weights)
    kernels.expert_linear(convolved[:, None], weight, chosen, by_choice)
    kernels.expert_linear_backward(by_choice, weight, chosen, d_convolved[:, None])
    kernels.convolve_backward(convolution, places, mixed, d_convolved, d_mixed)
    kernels.delta_rule_backward(net, places, qkv, a, b, d_mixed, *gradients)
    return weights, by_choice, *gradients


@pytest.mark.parametrize("threads", [1, 3])
def test_a_row_of_experts_and_recurrent_layers_ignores_its_neighbours(cpu, threads, set_threads):
    set_threads(threads)
    together = _hybrid_block(cpu.kernels, torch.bfloat16, slice(None))
    for rows in SUBSETS:
        for alone, whole in zip(_hybrid_block(cpu.kernels, torch.bfloat16, rows), together, strict=True):
            assert torch.equal(alone, whole[rows])


def test_a_program_defers_its_kernels_and_keeps_their_tensors_alive(cpu, set_threads):
    set_threads(2)
    expected = _block(cpu.kernels, *_block_inputs(cpu.device, torch.bfloat16))[-1]
    results = []
    replay = cpu.kernels.capture(
        lambda kernels: results.append(_block(kernels, *_block_inputs(cpu.device, torch.bfloat16))[-1]),
        cpu.device,
    )
    assert not results[0].any()
    gc.collect()
    for _ in range(2):
        replay()
        assert torch.equal(results[0], expected)


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_keep_the_accuracy(cpu, threads, set_threads):
    set_threads(threads)
    cases.check_attention(cpu, torch.float32, AttentionCase(batch=2, length=400, kinds="runs", strided=True))
    cases.check_attention(cpu, torch.bfloat16, AttentionCase(rows=1, group=2, length=0))  # Some threads idle.
    for check in ROW_CHECKS:
        check(cpu, torch.bfloat16, RowCase(strided=True, fp32_activations=True))


def _zeros(*shape, **options):
    return torch.zeros(shape, **options)


def _delta_net(qkv_width):
    rings = _zeros(1, 4, qkv_width), _zeros(1, 4, 2), _zeros(1, 4, 2)
    return DeltaNet(_zeros(1, 2, 8, 8), _zeros(1).int(), *rings, _zeros(2), _zeros(2))


BAD_CALLS = {
    "delta_rule_advance: the tensors": lambda k: k.delta_rule_advance(_delta_net(40), _zeros(1).int()),
    "choose_experts: the tensors": lambda k: k.choose_experts(
        _zeros(1, 2), None, _zeros(1, 3).int(), _zeros(1, 3)
    ),
    "expert_linear: the tensors": lambda k: k.expert_linear(
        _zeros(1, 2, 8), _zeros(4, 8, 8), _zeros(1, 3).int(), _zeros(1, 3, 8)
    ),
    "weight must have size 8": lambda k: k.linear(_zeros(2, 8), _zeros(4, 9), _zeros(2, 4)),
    "out must have size 2": lambda k: k.linear(_zeros(2, 8), _zeros(4, 8), _zeros(1, 4)),
    "bias must have size 4": lambda k: k.linear(_zeros(2, 8), _zeros(4, 8), _zeros(2, 4), _zeros(3)),
    "x must have 2 dimensions": lambda k: k.linear(_zeros(8), _zeros(4, 8), _zeros(1, 4)),
    "weight must be contiguous": lambda k: k.linear_backward(_zeros(2, 4), _zeros(8, 4).T, _zeros(2, 8)),
    "cannot be empty": lambda k: k.linear(_zeros(2, 0), _zeros(4, 0), _zeros(2, 4)),
    "gate has a dtype": lambda k: k.swiglu(_zeros(2, 8).double(), _zeros(2, 8), _zeros(2, 8)),
    "up has the wrong dtype": lambda k: k.swiglu(_zeros(2, 8), _zeros(2, 8).int(), _zeros(2, 8)),
    "8 is not a multiple of 3": lambda k: k.rms_norm(_zeros(2, 8), _zeros(3), 1e-6, _zeros(2, 8)),
    "8 is not a multiple of 6": lambda k: k.rope(_zeros(2, 8), _zeros(2, 3), _zeros(2, 3)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_refused(cpu, message):
    with pytest.raises(InputError, match=message):
        BAD_CALLS[message](cpu.kernels)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("values", lambda x: x[:, :, 1:]),
        ("kinds", lambda x: x[:, 1:]),
        ("kinds", torch.Tensor.int),
        ("span", torch.Tensor.long),
        ("gates", torch.Tensor.half),
    ],
)
def test_bad_attention_inputs_are_refused_by_name(cpu, name, change):
    a, _, make = cases.attention_case(AttentionCase(length=9), cpu.device, torch.float32)
    out = make.nan(*a.q.shape)
    with pytest.raises(InputError, match=f"attention: {name} "):
        cpu.kernels.attention(a._replace(**{name: change(getattr(a, name))}), out, None, None)
    assert out.isnan().all()


def test_an_unknown_instruction_set_is_refused(cpu):
    with pytest.raises(InputError, match="lacks the instruction set mmx"):
        type(cpu.kernels)("mmx").swiglu(_zeros(1, 1), _zeros(1, 1), _zeros(1, 1))
