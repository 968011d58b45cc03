"""Everything that needs a GPU, offline and in one JSON file: `make gpu-check`.

It needs the package's dependencies and pytest, and no build. With --toy it runs at a small
size on any machine, where its figures mean nothing.
"""

import argparse
import gc
import json
import os
import re
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks import gpu_steps, random_decoders, random_families
from crg_kernels.profiling import machine

FORMAT_VERSION = 2
_QWEN_CASES = ("sampled", "LoRA", "nf4", "int8", "against a static cache and torch.compile")


def gpu_tests(shards):
    """Most of their time goes on compiling kernels, which takes one core, so several processes share them."""

    def run(shard):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "tests/ops/test_gpu.py",
            "tests/test_gpu.py",
        ]
        environment = os.environ | {"CRG_TEST_SHARD": f"{shard}/{shards}", "OMP_NUM_THREADS": "2"}
        options = {"cwd": Path(__file__).parents[1], "env": environment, "timeout": 240}
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    with ThreadPoolExecutor(shards) as pool:
        results = list(pool.map(run, range(shards)))
    if failed := [result.stdout[-4000:] + result.stderr[-1000:] for result in results if result.returncode]:
        raise RuntimeError("\n".join(failed))
    return [result.stdout.splitlines()[-1] for result in results]


def all_steps(toy):
    """By name. Each takes the device, the backend and the memory bandwidth."""
    steps, tokens = {}, 8 if toy else 128
    for shape in ("LLaVA-7B", "Qwen2.5-VL-7B"):
        for keys, batch in [(32, 1)] if toy else [(1024, 1), (32768, 8)]:
            steps[f"attention, {shape}, {keys} keys, batch {batch}"] = partial(
                gpu_steps.kernels, shape, keys, batch
            )
    cases = [(name, "plain") for name in random_decoders.DECODERS]
    cases += [("Qwen2.5-VL-7B", case) for case in (_QWEN_CASES[:-1] if toy else _QWEN_CASES)]
    for name, case in cases:
        sizes = random_decoders.SMALL_DECODER if toy else random_decoders.DECODERS[name]
        steps[f"{name}, {case}"] = partial(gpu_steps.decoder, name, sizes, case, tokens)
    for name in () if toy else random_families.SHAPES:
        steps[f"family, {name}"] = partial(gpu_steps.family, name, tokens)
    steps["mixed calls"] = partial(gpu_steps.mixed_calls, 5 if toy else 500)
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--steps", default="", help="run only the steps whose name matches this pattern")
    options = parser.parse_args()
    if not (options.toy or torch.cuda.is_available()):
        parser.error("torch sees no GPU here. --toy runs the same steps at a small size on the CPU.")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    backend = "triton" if device.type == "cuda" else "auto"
    ceiling = machine.memory_bandwidth(device, 1 << (22 if options.toy else 30))
    steps = {name: partial(step, device, backend, ceiling) for name, step in all_steps(options.toy).items()}
    steps["tests"] = partial(gpu_tests, 1 if options.toy else 8)  # Last, so that a slow run loses no figure.

    report = {"format_version": FORMAT_VERSION, "toy": options.toy, "machine": machine.describe(device)}
    report |= {"bandwidth_gb_per_s": ceiling / 1e9, "results": {}, "failures": {}}
    for name, step in steps.items():
        if not re.search(options.steps, name):
            continue
        gc.collect()
        torch.cuda.empty_cache()
        start = time.monotonic()
        try:
            report["results"][name] = step()
        except ModuleNotFoundError as error:
            report["results"][name] = f"Skipped, as {error.name} is not installed."
        except Exception:  # GPU time is scarce, so the other steps still run.
            report["failures"][name] = traceback.format_exc()
        outcome = report["failures"].get(name) or json.dumps(report["results"][name])
        print(f"{name} ({time.monotonic() - start:.0f} s): {outcome}", flush=True)
        options.output.write_text(json.dumps(report, indent=1) + "\n")
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
