from pathlib import Path

import pytest
import torch

from benchmarks import workload
from crg_kernels.profiling import machine


def pytest_addoption(parser):
    parser.addoption("--photos", type=Path, help="a folder of JPEG photos (default: those in scikit-image)")


@pytest.fixture(scope="session")
def photos(request):
    return workload.photos(request.config.getoption("--photos"))


@pytest.fixture
def compare(benchmark):
    """Run `one_round()` `rounds` times, and report the median of each figure that it returns.

    A round times all contenders in turn, so a busy machine slows them alike.
    """

    def run(one_round, rounds):
        results = []
        benchmark.pedantic(lambda: results.append(one_round(len(results))), rounds=rounds)
        for name in results[0]:
            values = torch.tensor([result[name] for result in results], dtype=torch.float64)
            benchmark.extra_info[name] = float(
                values.mean() if name.startswith("mean") else values.quantile(0.5)
            )
        print(benchmark.extra_info)  # With -s, as each finishes.

    return run


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(", ".join(f"{k} {v}" for k, v in machine.describe(workload.DEVICE).items()))
    for result in config._benchmarksession.benchmarks:
        figures = ", ".join(
            f"{name} {value:.{0 if value >= 100 else 2}f}" for name, value in result.extra_info.items()
        )
        terminalreporter.write_line(f"{result.name}: {figures}")
