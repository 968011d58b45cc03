"""The Triton kernels on a real GPU. The other files run the same cases on the CPU."""

import pytest
import torch

from crg_kernels.ops import backends
from tests.ops import attention_cases as cases
from tests.ops.attention_cases import EDGE_CASES, AttentionCase
from tests.ops.harness import DTYPES, Target
from tests.ops.row_cases import ROW_CHECKS, RowCase

pytestmark = pytest.mark.gpu
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

MODELS = {
    "smolvlm": AttentionCase(rows=8, kv_heads=5, group=3, size=64, length=1100, kinds="runs"),
    "llava": AttentionCase(rows=1, kv_heads=32, group=1, size=128, length=8192, kinds="runs"),
    "qwen": AttentionCase(batch=2, rows=8, kv_heads=4, group=7, size=128, length=5000, kinds="padded"),
    "gemma": AttentionCase(kv_heads=4, group=2, size=256, length=3000, window=1024, softcap=50.0),
}
CASES = EDGE_CASES | MODELS


def gpu(index=0):
    device = torch.device("cuda", index)
    return Target(backends.kernels("triton", device, torch.float32), device)


@every_dtype
@pytest.mark.parametrize("name", CASES)
def test_attention(name, dtype):
    cases.check_attention(gpu(), dtype, CASES[name])


@every_dtype
def test_error_is_at_most_twice_plain_pytorchs(dtype):
    cases.check_error_ratios(gpu(), dtype)


def test_one_key_takes_all():
    cases.check_one_key_takes_all(gpu(), torch.float32)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_two_to_the_31(axis):
    cases.check_far_offsets(gpu(), axis)


@every_dtype
@pytest.mark.parametrize(
    "case", [RowCase(strided=True), RowCase(rows=8, groups=1, width=3584)], ids=["odd", "wide"]
)
@pytest.mark.parametrize("check", ROW_CHECKS)
def test_row_kernels(check, case, dtype):
    check(gpu(), dtype, case)


@every_dtype
def test_a_cuda_graph_follows_its_tensors(dtype):
    cases.check_replay(gpu(), dtype)


@every_dtype
def test_auto_chooses_triton(dtype):
    choice = backends.choose(gpu().device, dtype)
    assert choice.kernels.name == "triton", choice.reason


def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with torch.cuda.device(0):
        cases.check_attention(gpu(1), torch.float16, AttentionCase())
        cases.check_replay(gpu(1), torch.float16)
        for check in ROW_CHECKS:
            check(gpu(1), torch.float16, RowCase())
        assert torch.cuda.current_device() == 0
