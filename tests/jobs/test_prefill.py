import pytest
import torch
from PIL import Image

import crg_kernels as crg
from crg_kernels.inputs.chat import Chat
from crg_kernels.jobs.job import Job
from crg_kernels.jobs.requests import Request
from crg_kernels.models.prefill import Prefiller
from tests import checkpoint, checks, tiny


def test_an_image_is_encoded_and_prefilled_once_and_its_features_last_on_disk(photo, tmp_path):
    requests = [Request(str(n), (photo,), "the dog" + " of" * n, 4) for n in range(5)]
    methods = {name: crg.CRGConfig("paper", max_heads=count) for name, count in (("a", 0), ("b", 4))}

    def run(change=0.0):
        model, encoded, seen = tiny.model(), [], []
        model.model.multi_modal_projector.linear_1.bias += change
        model.model.vision_tower.register_forward_hook(lambda *_: encoded.append(1))
        prefiller = Prefiller(Chat(model, checkpoint.processor()), tmp_path / "features")
        whole, prefiller._whole = prefiller._whole, lambda inputs: seen.append(1) or whole(inputs)
        records = []
        Job(prefiller, 2).run(requests, methods, records.extend)
        return records, len(encoded), len(seen)

    records, *counts = run()
    assert (len(records), counts) == (10, [1, 1])
    assert run() == (records, 0, 1)
    assert run(change=0.1)[1] == 1
    for file in (tmp_path / "features").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert run() == (records, 1, 1)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_batch_of_prefills_decodes_as_each_prompt_alone(name):
    model = tiny.model(name)
    prompts = [tiny.inputs(name, (row,), seed) for seed, row in enumerate(("ttitttt", "titt"))]

    class Fixed(Chat):
        def inputs(self, images, prompt, max_new_tokens):
            return prompts[int(prompt)]

    prefiller = Prefiller(Fixed(model, None))
    count = 2 if prefiller.batches else 1
    prefilled = [prefiller.prefill([Image.new("RGB", (1, 1))], [str(n)], 6)[0] for n in range(count)]
    got = checks.gated(model, prefiller.batch(prefilled), 6)
    for row in range(count):
        expected = checks.gated(model, prompts[row], 6)
        assert torch.equal(got.sequences[row, -6:], expected.sequences[0, -6:])
        assert checks.relative_error(checks.logits_of(got)[row], checks.logits_of(expected)[0]) < 1e-4
