import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import crg_kernels as crg
from crg_kernels.decoding.effects import token_gradient

# Few distinct values, so that zeros and equal indices are common.
VALUES = torch.tensor([-4, -1, -0.25, 0, 0.5, 1, 2], dtype=torch.float64)


@settings(derandomize=True, database=None, max_examples=80, deadline=None)
@given(
    seed=st.integers(0, 2**20),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 7)),
    config=st.builds(
        crg.CRGConfig,
        max_heads=st.integers(0, 12),
        gamma=st.sampled_from([0.4, 0.5, 3]),
        scope=st.sampled_from(["range", "layer"]),
        conflict_a=st.sampled_from([None, (0.5, 1), (0.2, 0.3)]),
        conflict_b=st.sampled_from([None, (0, 0.5)]),
    ),
)
def test_gates_equal_the_references(seed, shape, config):
    effects = VALUES[torch.randint(len(VALUES), (*shape, 2), generator=torch.Generator().manual_seed(seed))]
    expected = [
        crg.reference.choose_gates(row[..., 0].tolist(), row[..., 1].tolist(), config) for row in effects
    ]
    torch.testing.assert_close(
        config.method.gates(effects)[..., 1], torch.tensor(expected, dtype=torch.float64)
    )


def test_the_schedule_by_hand():
    # Three heads in conflict A with rising VRI, one in B, and two that agree.
    effects = torch.tensor([[[3.0, -1], [1, 1], [1, -9]], [[-1, 1], [1, -1], [0, -1]]])
    expected = [[0.5 + 0.5 * 0.999, 1, 0.5 + 0.5 * 0.001], [0, 0.5 + 0.5 * 0.5**0.5, 1]]
    torch.testing.assert_close(crg.RouteGating().gates(effects)[..., 1], torch.tensor(expected))


@pytest.mark.parametrize("lead", [-5, 0, 12, 25])
def test_token_gradient_keeps_its_precision_when_the_token_is_near_certain(lead):
    logits = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    tokens = torch.tensor([0, 7, 49])
    logits[range(3), tokens] += lead
    exact = logits.double().requires_grad_()
    exact.log_softmax(-1)[range(3), tokens].sum().backward()
    direction, factor = token_gradient(logits, tokens)
    torch.testing.assert_close((direction * factor).double(), exact.grad, rtol=1e-4, atol=0)
    assert direction.half().abs().min() > 0
