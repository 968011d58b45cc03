"""The work of `crg eval` and of exact effects, beside plain loops, in the dtype that the command picks."""

import time

import pytest
import torch

import crg_kernels as crg
from benchmarks import workload
from crg_kernels.defaults import BATCH_SIZE
from crg_kernels.hf.loading import Checkpoint
from crg_kernels.inputs.images import load_image
from crg_kernels.jobs.job import Job
from crg_kernels.jobs.requests import Request
from crg_kernels.models.arithmetic import widening
from crg_kernels.models.prefill import Prefiller
from crg_kernels.profiling.timing import through_generate

OBJECTS = ("person", "dog", "car", "dining table", "cup", "bench")
METHODS = {
    "verify": crg.CRGConfig(),
    "contrast": crg.CRGConfig(method="contrast"),
    "paper": crg.CRGConfig("paper"),
}


@pytest.fixture(scope="module", params=workload.MODELS)
def chat(request):
    return Checkpoint(workload.MODELS[request.param]).load(one_tile=True)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@pytest.mark.filterwarnings("ignore:objective='yes_no'")
@pytest.mark.parametrize("benchmark_name", ["pope", "chair"])
def test_seconds_per_photo(compare, photos, chat, tmp_path, benchmark_name):
    """From the photo's file to its answers. No features are kept. The stock loop has our quick prefill."""
    asks = benchmark_name == "pope"
    prompts = [f"Is there a {x} in the image?" for x in OBJECTS] if asks else [workload.DEFAULT_PROMPT]
    count, stock_count, tokens = (8, 2, 16) if asks else (BATCH_SIZE, 3, 128)
    requests = []
    for index in range(count):
        photos[index % len(photos)].save(path := tmp_path / f"{index}.png")
        requests += [Request(f"{index} {x}", (path,), x, tokens, asks) for x in prompts]

    def stock():
        for request in requests[: stock_count * len(prompts)]:
            inputs = chat.inputs([load_image(request.images[0])], request.prompt, tokens)
            through_generate(chat.model, widens=True)(inputs, tokens)

    def ours(name, some=requests):
        records = []
        Job(Prefiller(chat), BATCH_SIZE).run(some, {name: METHODS[name]}, records.extend)
        assert all("text" in record for record in records)

    def one_round(_):
        figures = {"stock": seconds(stock) / stock_count}
        figures |= {name: seconds(lambda name=name: ours(name)) / count for name in METHODS}
        return figures | {f"stock / {name}": figures["stock"] / figures[name] for name in METHODS}

    ours("verify", requests[:1])
    compare(one_round, 1)


@torch.no_grad()
def test_exact_effects(compare, photos, chat):
    """Both routes of all heads, prefill included, beside a cached one-token forward for each, timed on 32."""
    model, inputs = chat.model, chat.inputs(photos[:1], workload.DEFAULT_PROMPT, 1)
    ids, shape = inputs["input_ids"], crg.effects(model, **inputs).visual.shape[1:]
    prompt = {**inputs, "input_ids": ids[:, :-1], "attention_mask": inputs["attention_mask"][:, :-1]}

    def forwards(cache):
        for head in range(32):
            gates = torch.ones(shape, device=model.device)
            gates.view(-1)[head] = 0
            with crg.gated(model, visual=gates, visual_mask=ids == model.config.image_token_id):
                model(input_ids=ids[:, -1:], past_key_values=cache).logits.cpu()
            cache.crop(-1)

    def one_round(_):
        outputs = []
        with widening(model):
            prefill = seconds(lambda: outputs.append(model(**prompt)))
        plain = prefill + seconds(lambda: forwards(outputs[0].past_key_values)) / 32 * 2 * shape.numel()
        ours = seconds(lambda: crg.exact_effects(model, **inputs).visual.cpu())
        return {"prefill": prefill, "forwards": plain, "ours": ours, "forwards / ours": plain / ours}

    compare(one_round, 3)
