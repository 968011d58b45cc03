"""The calls that the Python programs in the manual of release 0.1 make."""

import shutil

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import crg_kernels as crg
from crg_kernels import ops


@pytest.fixture
def model(checkpoint_folder):
    return AutoModelForImageTextToText.from_pretrained(checkpoint_folder)


@pytest.fixture
def processor(checkpoint_folder):
    return AutoProcessor.from_pretrained(checkpoint_folder)


@pytest.fixture
def inputs(processor, photo):
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}
    ]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=text, images=Image.open(photo), do_image_splitting=False, return_tensors="pt")


@pytest.mark.parametrize(
    "settings", [{}, {"preset": "paper"}, {"max_heads": 3, "trigger": "content"}], ids=str
)
def test_enable_and_generate(model, inputs, settings):
    crg.enable(model, **settings)
    out = model.generate(
        **inputs, max_new_tokens=8, return_dict_in_generate=True, output_logits=True, output_routes=True
    )
    assert torch.equal(out.sequences, crg.reference.generate(model, inputs, crg.config_of(model), 8))
    routes, steps = out.routes, len(out.logits)
    assert routes.visual.shape[:3] == (1, steps, len(routes.layers))
    assert routes.text.shape == routes.vri.shape == routes.gates.shape == routes.visual.shape
    assert routes.proposals.shape == routes.acted.shape == routes.grounding.shape == (1, steps)
    assert out.lengths.tolist() == [steps]


def test_gates_by_hand_have_the_effects_as_their_gradient(model, inputs):
    found = crg.effects(model, **inputs)
    text = torch.ones(found.text.shape[1:], requires_grad=True)
    with crg.gated(model, visual=1.0, text=text):
        model(**inputs).logits[0, -1].log_softmax(-1).max().backward()
    torch.testing.assert_close(text.grad, found.text[0], atol=1e-4, rtol=1e-4)


def test_observing_and_reading(model, processor, inputs):
    stock = model.generate(**inputs, max_new_tokens=8)
    crg.enable(model, processor, max_heads=0)
    out = model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True, output_routes=True)
    reading = crg.words(model, processor, out)
    assert torch.equal(out.sequences, stock)
    assert reading.grounding == pytest.approx(out.routes.grounding[0].tolist())


def test_a_model_folder_that_gates_itself(checkpoint_folder, model, inputs, tmp_path):
    folder = shutil.copytree(checkpoint_folder, tmp_path / "served")
    (folder / "custom_generate").mkdir()
    program = 'import crg_kernels\n\ngenerate = crg_kernels.custom_generate(preset="paper")\n'
    (folder / "custom_generate" / "generate.py").write_text(program)
    served = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)
    expected = crg.reference.generate(model, inputs, crg.CRGConfig("paper"), 8)
    assert torch.equal(served.generate(**inputs, max_new_tokens=8), expected)


def test_the_ops():
    torch.manual_seed(0)
    q, grad = torch.randn(2, 1, 1, 4, 16)
    k, v = torch.randn(2, 1, 1, 2, 16)
    keys, values = torch.randn(2, 1, 2, 6, 16)
    visual, gates = torch.arange(6)[None] < 3, torch.rand(1, 1, 4, 2)

    a = ops.attention_inputs(q, k, v, keys, values, visual)
    split = ops.split_routes(a)
    found = ops.route_effects(a, split, grad)
    out = ops.gated_attention(a._replace(gates=gates))

    torch.testing.assert_close(out, gates[..., :1] * split.visual + gates[..., 1:] * split.text)
    torch.testing.assert_close(found.effects[..., 0], (grad * split.visual).sum(-1))
