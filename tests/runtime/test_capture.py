"""What CUDA graphs need of the fused decoder, shown without a GPU."""

import collections

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from crg_kernels.meter import Meter
from crg_kernels.ops import Kernels
from crg_kernels.runtime.fused import workspace
from tests import checks, tiny

READS = {"tolist", "item", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"}


class HostReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in READS
        return func(*args, **kwargs or {})


class Trace(TorchDispatchMode):
    """Every op with its shapes and scalars. Fails on one that waits for the device or reads the host."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
        assert "lift_fresh" not in str(func)
        self.ops.append((func, tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride()), (args, kwargs))))
        return func(*args, **kwargs or {})


def padding_model(name, monkeypatch):
    monkeypatch.setattr(workspace, "PADDING_DEVICES", ("cpu",))
    model = tiny.model(name)
    model.lm_head.weight *= 4
    return model


@pytest.fixture
def model(monkeypatch):
    return padding_model("llava_qwen3", monkeypatch)


@pytest.mark.parametrize(
    ("name", "backend", "steps"),
    [("llava_qwen3", "torch", 12), ("llava_qwen3", "triton", 2), ("qwen3_5_moe", "torch", 6)],
)
def test_captured_regions_never_sync_and_replay_the_same_ops(name, backend, steps, monkeypatch):
    model = padding_model(name, monkeypatch)
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the GPU tests capture the Triton backend for real")
    replays, capture = collections.Counter(), Kernels.capture

    def checked_capture(kernels, region, *rest):
        run, traces = capture(kernels, region, *rest), []

        def replay():
            with monkeypatch.context() as patch:
                if backend == "triton":  # The interpreter reads its tensors; a real launch does not.
                    patch.setattr(type(kernels), "launch", lambda *_, **__: None)
                with HostReads() as reads, Trace() as trace:
                    run()
            assert reads.count == 0
            traces.append(trace.ops)
            assert traces[-1] == traces[0]
            replays[id(traces)] += 1
            run()

        return replay

    monkeypatch.setattr(Kernels, "capture", checked_capture)
    inputs = tiny.inputs(name)
    got = checks.gated(model, inputs, steps, {"backend": backend, "decoder": "fused"})
    checks.assert_same(got, checks.reference(model, inputs, steps))
    assert len(replays) >= 3  # The lower layers, the upper ones and the backward pass.
    assert max(replays.values()) >= 2


@pytest.mark.parametrize("rows", [tiny.ONE, tiny.PADDED], ids=len)
def test_padded_rows_change_nothing_and_new_lengths_capture_nothing(model, rows, monkeypatch):
    from crg_kernels.ops.cpu import CpuKernels

    captured, capture = [], CpuKernels.capture
    expected = checks.reference(model, tiny.inputs(rows=rows), 60)
    checks.enable(model, decoder="fused")
    monkeypatch.setattr(
        CpuKernels,
        "capture",
        lambda *args: captured.append((args[1].func.__name__, *args[1].keywords.values())) or capture(*args),
    )
    checks.assert_same(
        model.generate(**tiny.inputs(rows=rows), max_new_tokens=60, **checks.EVERYTHING), expected
    )
    for extra in range(1, 40, 7):
        model.generate(**tiny.inputs(rows=[row + "t" * extra for row in rows]), max_new_tokens=30 + extra)
    assert len(captured) == len(set(captured))
    assert {rows for _, rows, *_ in captured} <= {1, 2, 4, 8, 16, 32}


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_p": 0.9, "eos_token_id": tiny.EOS}], ids=len
)
def test_the_host_reads_at_most_once_a_sweep(model, options):
    def counts(steps):
        inputs = tiny.inputs()
        with Meter(torch.device("cpu")).recording() as meter, HostReads() as reads:
            model.generate(**inputs, max_new_tokens=steps, **options)
        return torch.tensor([reads.count, meter.counts["whole_sweeps"] + meter.counts["upper_sweeps"]])

    checks.enable(model)
    reads, sweeps = counts(80) - counts(1)
    assert 40 < reads <= sweeps
