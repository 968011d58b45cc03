"""The CPU attention ops, beside the reference's form and torch's ungated SDPA."""

import pytest
import torch
from torch.utils.benchmark import Timer

from benchmarks.attention import OPS, SHAPES, cache_bytes, contenders
from crg_kernels.profiling.machine import memory_bandwidth

CPU = torch.device("cpu")


@pytest.mark.parametrize("keys", [128, 1024, 8192])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_attention(compare, dtype, shape, keys):
    calls = {name: make() for name, make in contenders(SHAPES[shape], keys, 1, dtype, CPU, "cpu").items()}
    size = cache_bytes(SHAPES[shape], keys, 1, dtype)

    def one_round(_):
        timers = {
            name: Timer("call()", globals={"call": x}, num_threads=torch.get_num_threads())
            for name, x in calls.items()
        }
        seconds = {name: timer.blocked_autorange(min_run_time=0.05).median for name, timer in timers.items()}
        figures = {f"{op} us": 1e6 * seconds[op] for op in OPS}
        figures |= {f"{op} vs reference": seconds[f"reference {op}"] / seconds[op] for op in OPS}
        figures["gated vs SDPA"] = min(seconds["sdpa"], seconds["sdpa packed"]) / seconds["gated"]
        if size > 1e8:  # A smaller cache is not read from memory.
            ceiling = memory_bandwidth(CPU)
            figures |= {f"{op} share of bandwidth": size / seconds[op] / ceiling for op in OPS}
        return figures

    compare(one_round, 5)
