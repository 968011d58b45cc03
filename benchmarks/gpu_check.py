"""Everything that needs a GPU, offline and in one JSON file: `make gpu-check`.

It needs only torch, triton, transformers and pytest, and no build. With --toy it runs at a small
size on any machine, where its figures mean nothing.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

import crg_kernels as crg
from benchmarks import attention, replay
from crg_kernels.meter import Meter, now
from crg_kernels.models.anatomy import Anatomy
from crg_kernels.models.prompt import prompt_of
from crg_kernels.ops.graphs import CudaGraph
from crg_kernels.profiling import machine, profile, timing
from crg_kernels.runtime.engine import open_decoder
from crg_kernels.runtime.interface import DecoderSpec, Probe

FORMAT_VERSION = 1
IMAGE = 7
# Hidden size, MLP size, layers, query heads, KV heads, vocabulary.
DECODERS = {
    "LLaVA-1.5-7B": (4096, 11008, 32, 32, 32, 32064),
    "Qwen2.5-VL-7B": (3584, 18944, 28, 28, 4, 152064),
}
TOY_DECODER = (128, 128, 3, 1, 1, 256)


def seconds(call, device, repeats, *, graph=False):
    """The median time of a call. As a CUDA graph, it leaves out the time that Python takes to launch it."""

    def several():
        for _ in range(repeats):
            call()

    run = CudaGraph(several, device) if graph and device.type == "cuda" else several
    times = []
    for _ in range(4):
        start = now(device)
        run()
        times.append((now(device) - start) / repeats)
    return median(times[1:])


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


def kernels(shape, keys, batch, device, backend, ceiling):
    made = attention.contenders(attention.SHAPES[shape], keys, batch, torch.bfloat16, device, backend)
    times = {
        name: seconds(made[name](), device, 20, graph=True)
        for name in (*attention.OPS, "sdpa", "sdpa packed")
    }
    size = attention.cache_bytes(attention.SHAPES[shape], keys, batch, torch.bfloat16)
    return {
        "microseconds": {name: 1e6 * value for name, value in times.items()},
        "gated_speed_over_sdpa": min(times["sdpa"], times["sdpa packed"]) / times["gated"],
        "share_of_bandwidth": {name: size / times[name] / ceiling for name in attention.OPS},
    }


def random_model(name, sizes, device):
    """The named model's decoder behind a one-layer vision tower, and a prompt with 576 visual tokens."""
    keys = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    text = dict(zip(keys, sizes, strict=True)) | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    ids = torch.tensor([[1, *range(20, 24), *[IMAGE] * 576, *range(30, 50)]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    tower = {"hidden_size": 64, "intermediate_size": 64}
    if name.startswith("LLaVA"):
        tower |= {
            "model_type": "clip_vision_model",
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 336,
            "patch_size": 14,
        }
        config = transformers.LlavaConfig(
            text_config=text | {"model_type": "llama"}, vision_config=tower, image_token_index=IMAGE
        )
        inputs["pixel_values"] = torch.randn(1, 3, 336, 336)
    else:
        tower |= {"depth": 1, "num_heads": 1, "out_hidden_size": sizes[0], "fullatt_block_indexes": [0]}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, image_token_id=IMAGE)
        inputs |= {"pixel_values": torch.randn(48 * 48, 1176), "image_grid_thw": torch.tensor([[1, 48, 48]])}
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    with device:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    return model.eval().requires_grad_(False), dict(
        transformers.BatchFeature(inputs).to(device, torch.bfloat16)
    )


@torch.no_grad()
def sweeps(model, inputs, config, ceiling):
    """Each kind of pass alone: its time, and the weights that it reads as a share of the copy bandwidth."""
    anatomy = Anatomy(model)
    layers = config.method.layers_in(anatomy)
    upper = anatomy.share_from(layers[0])
    spec = DecoderSpec(layers, config.backend, "fused", steps=16, probes=4, pending=4)
    prompt = prompt_of(anatomy, inputs)
    with open_decoder(anatomy, spec) as decoder:
        decoder.load(prompt)
        probes = [Probe(0, prompt.length - 1, token) for token in range(30, 34)]
        direction = decoder.sweep(probes).softmax(-1)
        decoder.keep(range(4), pending=range(4))
        gates = torch.ones_like(decoder.effects(direction))
        passes = {
            "probe": (partial(decoder.sweep, probes[:1]), 1),
            "backward of 4 rows": (partial(decoder.effects, direction), upper),
            "gated forward of 4 rows, carrying 3": (partial(decoder.sweep, probes[:3], range(4), gates), 1),
        }
        times = {name: (seconds(call, model.device, 5), share) for name, (call, share) in passes.items()}
    size = profile.weight_bytes(model)
    return {
        name: {
            "ms": 1e3 * time,
            "ms_per_whole_sweep": 1e3 * time / share,
            "share_of_bandwidth": size * share / time / ceiling,
        }
        for name, (time, share) in times.items()
    }


def end_to_end(name, sizes, tokens, device, backend, ceiling):
    model, inputs = random_model(name, sizes, device)
    config = crg.CRGConfig(preset="paper", backend=backend, decoder="fused")
    result = {"sweeps": sweeps(model, inputs, config, ceiling)}
    methods, times = timing.runners(model, config), {}
    for method, count in (("stock", tokens // 2), ("reference", tokens // 4), ("ungated", tokens)):
        times[method] = [methods[method](inputs, count) for _ in range(3)][1:]
    meter, times["gated"] = Meter(device), []
    for answer in range(5):
        with replay.replaying(answer, device):
            with meter.recording():
                methods["gated"](inputs, tokens)
            times["gated"].append([methods["gated"](inputs, tokens) for _ in range(2)][1])
    per_token = {method: 1e3 * median(run.per_token for run in runs) for method, runs in times.items()}
    count = profile.count_sweeps(meter, model, config) / meter.counts["tokens"]
    sweep = median(each["ms_per_whole_sweep"] for each in result["sweeps"].values())
    recorded = json.loads(replay.RECORDING.read_text())["model"]
    return result | {
        "lookahead": f"replayed from {recorded}; the weights are random",
        "ms_per_token": per_token,
        "first_token_ms": {
            method: 1e3 * median(run.first_token for run in runs) for method, runs in times.items()
        },
        "sweeps_per_token": count,
        "time_over_sweeps_times_sweep_time": per_token["gated"] / (count * sweep),
        "speed_over_stock": per_token["stock"] / per_token["gated"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    options = parser.parse_args()
    if not (options.toy or torch.cuda.is_available()):
        parser.error("torch sees no GPU here. --toy runs the same steps at a small size on the CPU.")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    backend = "triton" if device.type == "cuda" else "auto"
    ceiling = machine.memory_bandwidth(device, 1 << (22 if options.toy else 30))
    common = {"device": device, "backend": backend, "ceiling": ceiling}
    steps = {}
    for shape in ("LLaVA-7B", "Qwen2.5-VL-7B"):
        for keys, batch in [(32, 1)] if options.toy else [(1024, 1), (32768, 8)]:
            steps[f"attention, {shape}, {keys} keys, batch {batch}"] = partial(
                kernels, shape, keys, batch, **common
            )
    for name, sizes in DECODERS.items():
        steps[name] = partial(
            end_to_end, name, *((TOY_DECODER, 8) if options.toy else (sizes, 128)), **common
        )

    steps["tests"] = partial(gpu_tests, 1 if options.toy else 8)  # Last, so that a slow run loses no figure.

    report = {"format_version": FORMAT_VERSION, "toy": options.toy, "machine": machine.describe(device)}
    report |= {"bandwidth_gb_per_s": ceiling / 1e9, "results": {}, "failures": {}}
    for name, step in steps.items():
        gc.collect()
        torch.cuda.empty_cache()
        start = time.monotonic()
        try:
            report["results"][name] = step()
        except Exception:  # GPU time is scarce, so the other steps still run.
            report["failures"][name] = traceback.format_exc()
        outcome = report["failures"].get(name) or json.dumps(report["results"][name], indent=1)
        print(f"{name} ({time.monotonic() - start:.0f} s): {outcome}", flush=True)
        options.output.write_text(json.dumps(report, indent=1) + "\n")
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
