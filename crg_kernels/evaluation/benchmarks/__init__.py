"""The paper's five benchmarks."""

from crg_kernels.evaluation.benchmarks.amber import Amber
from crg_kernels.evaluation.benchmarks.base import Benchmark
from crg_kernels.evaluation.benchmarks.chair import Chair
from crg_kernels.evaluation.benchmarks.mme import Mme
from crg_kernels.evaluation.benchmarks.mmhal import MmHal
from crg_kernels.evaluation.benchmarks.pope import Pope

BENCHMARKS: dict[str, type[Benchmark]] = {
    "pope": Pope,
    "chair": Chair,
    "mme": Mme,
    "amber": Amber,
    "mmhal": MmHal,
}
