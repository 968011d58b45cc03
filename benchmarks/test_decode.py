"""Gated decoding through `model.generate`, beside stock `generate` and the reference.

Unless a name says otherwise, the preset is "paper" and times are milliseconds per token after the first.
Each round has another photo.
"""

import contextlib
import functools
import subprocess
import sys
import time

import peft
import pytest
import torch
import transformers

import crg_kernels as crg
from benchmarks import workload
from crg_kernels.meter import Meter
from crg_kernels.profiling import machine, profile, timing
from examples.own_method import LargestText

PAPER = crg.CRGConfig(preset="paper")
TOKENS = 128
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
FILLER = "It is a fine day. "  # Six tokens.
each_model = pytest.mark.parametrize("size", workload.MODELS)


def prepared(size, dtype=torch.bfloat16):
    return _prepared(size, dtype)


@functools.cache
def _prepared(size, dtype):
    model, processor = workload.load(workload.MODELS[size], dtype)
    workload.encode_images_once(model)
    model.generation_config.eos_token_id = None  # Every answer has the full length.
    methods = timing.runners(model, PAPER) | {
        "general": timing.gated_runner(model, PAPER.replace(decoder="general")),
        "default": timing.gated_runner(model, crg.CRGConfig(), processor),
        "own": timing.gated_runner(model, crg.CRGConfig(method=LargestText())),
    }
    return model, methods, functools.partial(workload.ask, processor, model=model)


def race(methods, inputs, tokens, **options):
    """`tokens` says which methods run, and for how long."""
    figures = {}
    for name, count in tokens.items():
        with workload.quick_prefill():
            figures[name] = 1e3 * methods[name](inputs, count, **options).per_token
    return figures | {
        f"{name} / gated": figures[name] / figures["gated"] for name in tokens if name != "gated"
    }


def warm(methods, inputs, **options):
    race(methods, inputs, {"gated": 32}, **options)


@each_model
def test_first_token_and_memory(compare, photos, size):
    """With the model's own vision tower and prefill, and a model enabled anew in each round.

    It runs first, while no other model adds to the process's memory.
    """
    model, processor = workload.load(workload.MODELS[size], torch.bfloat16)
    stock = timing.through_generate(model)

    def one_round(index):
        inputs, runs, peaks = workload.ask(processor, [photos[index]], model), {}, {}

        def run(name):
            peaks[name] = machine.peak_memory(lambda: runs.update({name: stock(inputs, 32)}), model.device)

        run("stock")
        with crg.enable(model, config=PAPER):
            run("gated")
        return {
            "stock first token s": runs["stock"].first_token,
            "first token, gated / stock": runs["gated"].first_token / runs["stock"].first_token,
            "peak memory, gated / stock": peaks["gated"] / peaks["stock"],
        }

    compare(one_round, 2)


@each_model
@pytest.mark.parametrize("case", ["bf16", "fp32", "sampled"])
def test_batch_1(compare, photos, size, case):
    _, methods, ask = prepared(size, torch.float32 if case == "fp32" else torch.bfloat16)
    options = SAMPLED if case == "sampled" else {}
    torch.manual_seed(0)
    warm(methods, ask(photos[:1]), **options)

    def one_round(index):
        figures = race(
            methods, ask([photos[index]]), dict.fromkeys(("stock", "gated", "ungated"), TOKENS), **options
        )
        figures["gated / ungated"] = 1 / figures.pop("ungated / gated")
        return figures | {"memory GB/s": machine.memory_bandwidth(workload.DEVICE) / 1e9}

    compare(one_round, 7 if case == "bf16" else 3)


@each_model
@pytest.mark.parametrize("case", ["bf16", "sampled", "tiles"])
def test_the_default(compare, photos, size, case):
    _, methods, ask = prepared(size)
    methods = methods | {"gated": methods["default"]}
    options = SAMPLED if case == "sampled" else {}
    torch.manual_seed(0)
    warm(methods, ask(photos[:1]), **options)

    def one_round(index):
        inputs = ask([photos[index]], tiles=case == "tiles")
        return race(methods, inputs, dict.fromkeys(("stock", "gated", "ungated"), TOKENS), **options)

    compare(one_round, {"bf16": 5, "sampled": 3, "tiles": 1}[case])


@each_model
def test_the_headline(compare, photos, size):
    """Both methods beside one stock run."""
    _, methods, ask = prepared(size)
    tokens = dict.fromkeys(("stock", "ungated", "default", "gated"), TOKENS)
    race(methods, ask(photos[:1]), dict.fromkeys(tokens, 16))

    def one_round(index):
        figures = race(methods, ask([photos[index]]), tokens)
        return figures | {"stock / default": figures["stock"] / figures["default"]}

    compare(one_round, 3)


@each_model
def test_a_whole_call(compare, photos, size):
    """Seconds, with the model's own vision tower and prefill."""
    model, processor = workload.load(workload.MODELS[size], torch.bfloat16)
    model.generation_config.eos_token_id = None
    methods = {
        "stock": timing.through_generate(model),
        "default": timing.gated_runner(model, crg.CRGConfig(), processor),
        "gated": timing.gated_runner(model, PAPER),
    }

    def one_round(index):
        runs = {
            name: run(workload.ask(processor, [photos[index]], model), TOKENS)
            for name, run in methods.items()
        }
        return {name: run.first_token + run.per_token * (TOKENS - 1) for name, run in runs.items()}

    compare(one_round, 1)


@each_model
def test_lora(compare, photos, size):
    """Unmerged adapters of rank 16 on all of the decoder's projections, under every method and stock."""
    plain, _, ask = prepared(size)
    model, processor = timing.twin(plain), transformers.AutoProcessor.from_pretrained(plain.name_or_path)
    peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    ).eval()
    methods = {
        "stock": timing.through_generate(model),
        "default": timing.gated_runner(model, crg.CRGConfig(), processor),
        "gated": timing.gated_runner(model, PAPER),
    }
    race(methods, ask(photos[:1]), {"default": 16, "gated": 16})

    def one_round(index):
        figures = race(methods, ask([photos[index]]), {"stock": 32, "default": TOKENS, "gated": TOKENS})
        return figures | {"stock / default": figures["stock"] / figures["default"]}

    compare(one_round, 3)


@each_model
def test_a_users_method(compare, photos, size):
    _, methods, ask = prepared(size)
    race(methods, ask(photos[:1]), {"own": 32, "gated": 32})
    compare(lambda index: race(methods, ask([photos[index]]), {"own": TOKENS, "gated": TOKENS}), 5)


@each_model
@pytest.mark.parametrize("batch", [4, 8])
def test_lookahead_in_a_batch(compare, photos, size, batch):
    """Times and sweeps are for a step of the whole batch."""
    model, methods, ask = prepared(size)
    methods = methods | {"no lookahead": timing.gated_runner(model, PAPER.replace(lookahead=0))}

    def one_round(index):
        inputs = ask([photos[(index * batch + row) % len(photos)] for row in range(batch)])
        figures = {}
        for name in ("no lookahead", "gated"):  # This also warms them up.
            with Meter(model.device).recording() as meter, workload.quick_prefill():
                methods[name](inputs, TOKENS)
            figures[f"{name} sweeps"] = profile.count_sweeps(meter, model, PAPER) / TOKENS
        return figures | race(methods, inputs, {"no lookahead": TOKENS, "gated": TOKENS})

    compare(one_round, 2)


@each_model
def test_observing(compare, photos, size):
    """Grounding scores for the stock model's tokens."""
    _, methods, ask = prepared(size)
    observing = functools.partial(methods["ungated"], return_dict_in_generate=True, output_routes=True)
    methods = {"observing": observing, "gated": methods["ungated"]}
    race(methods, ask(photos[:1]), {"observing": 64, "gated": 32})

    def one_round(index):
        figures = race(methods, ask([photos[index]]), dict.fromkeys(methods, TOKENS))
        return {name.replace("gated", "ungated"): value for name, value in figures.items()}

    compare(one_round, 5)


@each_model
@pytest.mark.parametrize(
    ("batch", "dtype"), [(1, "bfloat16"), (8, "bfloat16"), (32, "bfloat16"), (1, "float32")]
)
def test_against_the_reference(compare, photos, size, batch, dtype):
    _, methods, ask = prepared(size, getattr(torch, dtype))
    # The plain methods can take seconds a token. A shorter answer only flatters them.
    tokens = (
        {"reference": 24, "general": 24, "gated": TOKENS}
        if batch == 1
        else {"reference": 4, "stock": 4, "gated": 16}
    )

    def one_round(index):
        return race(methods, ask([photos[(index + row) % 8] for row in range(batch)]), tokens)

    compare(one_round, 3 if batch == 1 else 1)


@each_model
def test_sweeps(compare, photos, size):
    model, methods, ask = prepared(size)

    def one_round(index):
        with Meter(model.device).recording() as meter, workload.quick_prefill():
            methods["gated"](ask([photos[index]]), TOKENS)
        figures = {
            "mean sweeps": profile.count_sweeps(meter, model, PAPER),
            "mean changed": meter.counts["changed"],
        }
        figures |= {f"mean {name}": 1e3 * meter.seconds[name] for name in profile.PHASES}
        return {name: value / TOKENS for name, value in figures.items()}

    compare(one_round, min(20, len(photos)))


@each_model
def test_first_call(compare, photos, size):
    """`enable` and the first answer on a fresh model, less the same answer again."""
    model, _, ask = prepared(size)

    def one_round(index):
        fresh, inputs, seconds = timing.twin(model), ask([photos[index]]), []
        with workload.quick_prefill():
            fresh.generate(**inputs, max_new_tokens=1)
        for _ in range(2):
            start = time.perf_counter()
            crg.enable(fresh, config=PAPER)
            with workload.quick_prefill():
                fresh.generate(**inputs, max_new_tokens=64)
            seconds.append(time.perf_counter() - start)
        return {"extra seconds": seconds[0] - seconds[1]}

    compare(one_round, 3)


@pytest.mark.parametrize(
    ("size", "case"), [("256M", "tiles"), ("500M", "tiles"), ("256M", "8192 keys"), ("256M", "1024 tokens")]
)
def test_long(compare, photos, size, case):
    _, methods, ask = prepared(size)
    options = {
        "tiles": {"tiles": True},
        "8192 keys": {"prompt": FILLER * 1340 + workload.DEFAULT_PROMPT},
    }
    inputs = ask(photos[:1], **options.get(case, {}))
    tokens = dict.fromkeys(("stock", "gated"), {"1024 tokens": 1024, "8192 keys": 64}.get(case, TOKENS))
    compare(
        lambda _: race(methods, inputs, tokens) | {"prompt tokens": inputs["input_ids"].shape[1]},
        2 if case == "tiles" else 1,
    )


def test_ten_times_the_length(compare, photos):
    """How the decoding time and the peak memory grow from 82 + 64 tokens to ten times that."""
    model, _, ask = prepared("256M")

    def measure(gated, prompt, tokens):
        fresh, inputs, runs = timing.twin(model), ask(photos[:1], prompt=prompt), []
        with crg.enable(fresh, config=PAPER) if gated else contextlib.nullcontext(), workload.quick_prefill():
            peak = machine.peak_memory(
                lambda: runs.append(timing.through_generate(fresh)(inputs, tokens)), model.device
            )
        return runs[0].per_token * tokens, peak / 1e6

    def one_round(_):
        figures = {}
        measure(False, workload.DEFAULT_PROMPT, 2)  # Encodes the photo.
        for name in ("stock", "gated"):
            short = measure(name == "gated", workload.DEFAULT_PROMPT, 64)
            long = measure(name == "gated", FILLER * 123 + workload.DEFAULT_PROMPT, 640)
            figures |= {f"{name} time, times": long[0] / short[0], f"{name} MB more": long[1] - short[1]}
        return figures

    compare(one_round, 1)


def test_against_a_static_cache_and_torch_compile(compare, photos):
    model, methods, ask = prepared("256M")
    options = {"cache_implementation": "static", "compile_config": transformers.CompileConfig(mode="default")}
    options["compile_config"]._compile_all_devices = True
    compiled = functools.partial(timing.through_generate(timing.twin(model)), **options)
    compiled(ask(photos[:1]), TOKENS)

    def one_round(index):
        inputs = ask([photos[index]])
        figures = {"compiled": 1e3 * compiled(inputs, TOKENS).per_token} | race(
            methods, inputs, {"gated": TOKENS}
        )
        return figures | {"compiled / gated": figures["compiled"] / figures["gated"]}

    compare(one_round, 3)


def test_the_pipeline(compare, photos):
    model, _, _ = prepared("256M")
    processor = transformers.AutoProcessor.from_pretrained(model.name_or_path, do_image_splitting=False)

    def through_pipeline(model):
        pipeline = transformers.pipeline(
            "image-text-to-text", model=model, processor=processor, device=model.device
        )

        def run(photo, count):
            clock = timing.Clock()
            pipeline(
                text=workload.chat(image=photo), generate_kwargs={"streamer": clock, "max_new_tokens": count}
            )
            return clock.timing()

        return run

    methods = {"stock": timing.twin(model), "gated": crg.enable(timing.twin(model), config=PAPER).model}
    methods = {name: through_pipeline(x) for name, x in methods.items()}
    warm(methods, photos[0])
    compare(lambda index: race(methods, photos[index], dict.fromkeys(methods, TOKENS)), 3)


def test_the_command(compare, photos, tmp_path):
    """A whole run of `crg generate` with its default dtype, in seconds."""
    photos[0].save(tmp_path / "photo.png")
    command = [sys.executable, "-m", "crg_kernels", "generate", tmp_path / "photo.png", "--one-tile"]
    command += ["--model", workload.MODELS["256M"], "--preset", "paper", "--max-new-tokens"]

    def seconds(tokens):
        start = time.perf_counter()
        subprocess.run([*command, str(tokens)], check=True, capture_output=True)
        return time.perf_counter() - start

    compare(lambda _: {"1 token": seconds(1), "128 tokens": seconds(TOKENS)}, 2)
