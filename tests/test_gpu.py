"""Whole models on CUDA. Like tests/ops/test_gpu.py, this needs no package beyond the runtime's and pytest."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import crg_kernels as crg
from tests import checks, tiny

pytestmark = pytest.mark.gpu
TRITON = {"backend": "triton"}


def placed(name, rows=tiny.PADDED, device="cuda", dtype=torch.float32):
    model = tiny.model(name)
    model.get_output_embeddings().weight *= 4
    return model.to(device, dtype), tiny.cast(tiny.cast(tiny.inputs(name, rows), device), dtype)


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("rows", [tiny.ONE, tiny.PADDED], ids=len)
@pytest.mark.parametrize(
    ("name", "decoder"),
    [
        ("llava", "fused"),
        ("llava", "general"),
        ("qwen3_vl", "fused"),
        ("gemma4", "fused"),
        ("lfm2_vl", "general"),
        ("lfm2_vl", "fused"),
        ("qwen3_5_moe", "fused"),
    ],
)
def test_equals_the_reference(name, decoder, rows):
    model, inputs = placed(name, rows)
    got = checks.gated(model, inputs, 24, TRITON | {"decoder": decoder})
    checks.assert_same(got, checks.reference(model, inputs, 24))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.015)])
def test_sixteen_bits(dtype, tolerance):
    checks.assert_close_on_the_same_tokens(
        *placed("llava", dtype=dtype), tolerance, TRITON | {"decoder": "fused"}
    )


def test_auto_chooses_triton():
    assert crg.ops.kernels("auto", torch.device("cuda", 0), torch.bfloat16).name == "triton"


def test_the_cache_grows_under_captured_graphs():
    model, inputs = placed("llava", tiny.ONE)
    ids = checks.gated(model, inputs, 600, TRITON).sequences
    start = {"input_ids": ids[:, :-5], "attention_mask": torch.ones_like(ids[:, :-5])}
    assert torch.equal(ids, checks.reference(model, inputs | start, 5).sequences)


def test_threads_do_not_share_a_graph():
    model, _ = placed("llava")
    requests = [tiny.cast(tiny.inputs(seed=seed), "cuda") for seed in range(8)]
    checks.enable(model, **TRITON)

    def run(inputs):
        return model.generate(**inputs, max_new_tokens=16).tolist()

    expected = list(map(run, requests))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, requests)) == expected


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_second_device():
    model, inputs = placed("llava", device="cuda:1")
    checks.assert_same(checks.gated(model, inputs, 8, TRITON), checks.reference(model, inputs, 8))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_model_spread_over_two_devices():
    accelerate = pytest.importorskip("accelerate")
    model, inputs = placed("llava")
    expected = checks.reference(model, inputs, 8)
    accelerate.dispatch_model(model, tiny.device_map(0, 1))
    checks.assert_same(checks.gated(model, inputs, 8, TRITON), expected)
