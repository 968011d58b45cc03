"""The attention kernels of every backend against the reference."""

import pytest
import torch
from hypothesis import strategies as st

from tests.ops import attention_cases as cases
from tests.ops.attention_cases import EDGE_CASES, AttentionCase
from tests.ops.harness import DTYPES, FULL, NAN
from tests.ops.strategies import attention_cases, for_all


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_cases(target, name):
    dtypes = DTYPES
    if target.interpreted and not FULL:
        dtypes = [torch.float32, torch.bfloat16 if list(EDGE_CASES).index(name) % 2 else torch.float16]
    for dtype in dtypes:
        cases.check_attention(target, dtype, EDGE_CASES[name])


def test_any_case(target):
    examples = st.tuples(st.sampled_from(DTYPES), attention_cases)
    for_all(examples, lambda x: cases.check_attention(target, *x), target, compiled=60, interpreted=7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_error_is_at_most_twice_plain_pytorchs(target, dtype):
    cases.check_error_ratios(target, dtype)


def test_one_key_takes_all(target):
    cases.check_one_key_takes_all(target, torch.float32)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["sequence", "head", "position"])
def test_offsets_past_two_to_the_31(target, axis):
    cases.check_far_offsets(target, axis)


def test_a_captured_region_follows_its_tensors(target):
    cases.check_replay(target, torch.bfloat16)


def test_each_output_is_optional(target):
    a, grad, make = cases.attention_case(
        AttentionCase(rows=1, group=2, length=9), target.device, torch.float32
    )
    outputs = cases.attention_outputs(a, make)
    cases.run_attention(target.kernels, a, grad, outputs)
    routes, stats = (torch.full_like(outputs[name], NAN) for name in ("routes", "stats"))
    target.kernels.attention(a, None, routes, None)
    target.kernels.attention(a, None, None, stats)
    assert torch.equal(routes, outputs["routes"])
    assert torch.equal(stats, outputs["stats"])


def test_each_row_reads_the_cached_sequence_that_it_names(target):
    case = AttentionCase(batch=3, rows=1, group=2, length=40, size=16, kinds="padded", spans="ragged")
    a, grad, make = cases.attention_case(case, target.device, torch.float32)
    shared = a._replace(keys=a.keys[:2].nan_to_num(), values=a.values[:2].nan_to_num(), kinds=a.kinds[:2])
    sequences = torch.tensor([1, 0, 1], dtype=torch.int32, device=target.device)
    copied = a._replace(
        keys=shared.keys[sequences], values=shared.values[sequences], kinds=shared.kinds[sequences]
    )
    got, expected = cases.attention_outputs(a, make), cases.attention_outputs(a, make)
    cases.run_attention(target.kernels, shared, grad, got, sequences)
    cases.run_attention(target.kernels, copied, grad, expected)
    torch.testing.assert_close(got, expected, atol=0, rtol=0)
