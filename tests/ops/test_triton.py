"""How the Triton backend divides its work, and what its kernels need of a GPU. No GPU is used for that."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from crg_kernels.errors import BackendError, InputError
from tests.ops import attention_cases as cases
from tests.ops.attention_cases import AttentionCase
from tests.ops.harness import FULL

pytest.importorskip("triton", reason="Triton is installed only on Linux")

# The most that one program may have, by compute capability.
SHARED_BYTES = {
    sm: 1024 * size for sm, size in {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("processors", [0, 3, 10], ids=["1-split", "6-splits", "20-splits"])
def test_any_number_of_splits(triton_target, processors, monkeypatch):
    card = triton_target.kernels.card(triton_target.device)._replace(processors=processors)
    monkeypatch.setattr(triton_target.kernels, "card", lambda device: card)
    case = AttentionCase(group=2, length=300, kinds="runs", window=270)
    cases.check_attention(triton_target, torch.float16, case)


def test_no_rows_launch_nothing(triton_target):
    a, grad, make = cases.attention_case(AttentionCase(length=9), triton_target.device, torch.float32)
    outputs = cases.attention_outputs(a, make)
    empty = a._replace(**{name: getattr(a, name)[:, :0] for name in ("q", "k", "v", "span", "gates")})
    cases.run_attention(triton_target.kernels, empty, grad[:, :0], {n: x[:, :0] for n, x in outputs.items()})
    assert all(x.isnan().all() for x in outputs.values())


def test_what_the_kernels_cannot_take_is_refused(triton_target):
    a, _, make = cases.attention_case(AttentionCase(size=520, length=1), triton_target.device, torch.float32)
    with pytest.raises(BackendError, match="up to 512, not 520"):
        triton_target.kernels.attention(a, make.nan(*a.q.shape), None, None)
    x = make.normal(4, 4)
    with pytest.raises(InputError, match="last dimension must be contiguous"):
        triton_target.kernels.swiglu(x.T, x, make.nan(4, 4))


def test_the_interpreter_catches_an_access_outside_a_tensor(triton_target):
    if not triton_target.interpreted:
        pytest.skip("it takes the interpreter")
    x = torch.ones(4, 8)
    with pytest.raises(Exception, match="went outside its tensors"):
        triton_target.kernels.scale(x[:3], 2.0, x.clone()[:2])


def _attention(capability, dtype, size, heads, kv_heads, rows, **options):
    shape = {"size": size, "heads": heads, "kv_heads": kv_heads, "rows": rows}
    return {"capability": capability, "op": "attention", "dtype": dtype, **shape, **options}


def _rowwise(capability, dtype, width, size):
    return {"capability": capability, "op": "rowwise", "dtype": dtype, "width": width, "size": size}


def _jobs():
    # Lengths, windows and alignments that Triton would compile apart, if it were allowed to.
    yield _attention(90, "bfloat16", 128, 28, 4, 1, lengths=[1024, 0, 1, 4, 77])
    yield _attention(89, "float16", 256, 8, 4, 1, softcap=50.0, indexed=True)
    yield _attention(80, "float32", 64, 15, 5, 1)
    yield _attention(75, "float16", 128, 28, 4, 4)
    yield _attention(120, "bfloat16", 128, 32, 8, 8)
    yield _rowwise(90, "bfloat16", 4096, 128)
    yield {"capability": 90, "op": "quantised", "dtype": "bfloat16", "width": 1024}
    yield {"capability": 90, "op": "experts", "dtype": "bfloat16", "rows": 8}
    yield {"capability": 90, "op": "recurrent", "dtype": "bfloat16"}
    if FULL:
        for capability, dtype in product(SHARED_BYTES, ("float32", "float16", "bfloat16")):
            if capability == 75 and dtype != "float16":
                continue  # That card has no bf16, and too little memory for fp32.
            yield _rowwise(capability, dtype, 8192, 80)
            yield {"capability": capability, "op": "quantised", "dtype": dtype, "width": 1024}
            yield {"capability": capability, "op": "experts", "dtype": dtype, "rows": 64}
            yield {"capability": capability, "op": "recurrent", "dtype": dtype}
            for size in (16, 32, 64, 80, 96, 128, *((256, 512) if capability > 75 else ())):
                yield _attention(capability, dtype, size, 32, 32, 1)  # The lowest tile.
                yield _attention(capability, dtype, size, 7, 1, 8, softcap=50.0)  # The tallest.


JOBS = {"sm_" + "-".join(str(x) for x in job.values() if not isinstance(x, list)): job for job in _jobs()}


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.aot", json.dumps(list(JOBS.values()))]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return dict(zip(JOBS, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize("name", JOBS)
def test_kernels_compile_once_and_fit_the_card(compiled, name):
    job, kernels = JOBS[name], compiled[name]
    assert (
        len(kernels)
        == {"attention": 6, "rowwise": 12, "quantised": 6, "experts": 9, "recurrent": 7}[job["op"]]
    )
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_BYTES[job["capability"]], kernel
        if kernel["kernel"].endswith("_split") and job["capability"] >= 80:
            assert kernel["pipelined"], kernel
            assert kernel["tensor_cores"] == (job["dtype"] != "float32"), kernel  # In fp32 they mean TF32.
