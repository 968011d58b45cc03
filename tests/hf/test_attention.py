"""RouteAttention, gates set by hand, and `effects`."""

import warnings

import pytest
import torch

import crg_kernels as crg
from tests import checks, tiny

INPUTS = tiny.inputs(rows=tiny.PADDED)
SHAPE = (2, 4, 6)


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "gemma3", "paligemma2"])
def test_selected_by_name_it_is_ordinary_attention_and_says_so_once(name):
    model, inputs = tiny.model(name, attention="crg"), tiny.inputs(name, tiny.PADDED)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", crg.CRGWarning)
        gated = checks.gated(model, inputs, 4)
        model(**inputs)
        assert not caught
        checks.stock(model, inputs, 4)
        ungated = checks.stock(model, inputs, 4)
    assert ["no gates" in str(x.message) for x in caught] == [True]
    plain = tiny.model(name)
    assert (
        checks.relative_error(checks.logits_of(ungated), checks.logits_of(checks.stock(plain, inputs, 4)))
        < 1e-5
    )
    checks.assert_same(gated, checks.reference(plain, inputs, 4))


@pytest.mark.parametrize("positions", ["last", "all"])
def test_unit_gates_by_hand_are_the_stock_model(positions):
    model = tiny.model()
    before, expected = checks.state_of(model), model(**INPUTS).logits
    with crg.gated(model, positions=positions):
        assert torch.equal(model(**INPUTS).logits, expected)
    assert checks.state_of(model) == before


@pytest.mark.parametrize("decoder", checks.DECODERS)
def test_effects_equal_central_differences_and_the_gates_gradient(decoder):
    model = tiny.model()
    effects = crg.effects(model, config=crg.CRGConfig(decoder=decoder), **INPUTS)
    assert effects.visual.shape == effects.vri.shape == SHAPE
    model, inputs = model.double(), tiny.cast(INPUTS, torch.double)

    def score(gates):
        with crg.gated(model, visual=gates[0], text=gates[1]):
            return model(**inputs).logits[:, -1].log_softmax(-1)[range(2), effects.token]

    # Norms compute in fp32 whatever the model's dtype, which rules out a smaller step.
    steps = 1e-2 * torch.eye(48, dtype=torch.double).view(48, 2, 4, 6)
    differences = torch.stack([score(1 + step) - score(1 - step) for step in steps], 1) / 2e-2
    found = torch.stack([effects.visual, effects.text], 1)
    assert checks.relative_error(found.flatten(1), differences) < 1e-3
    gates = torch.ones(2, *SHAPE, dtype=torch.double, requires_grad=True)
    assert (
        checks.relative_error(found, torch.autograd.grad(score(gates).sum(), gates)[0].transpose(0, 1)) < 1e-4
    )


def test_effects_ignore_the_checkpoints_decoding_rule_and_leave_the_model_alone():
    model = tiny.model()
    model.generation_config.update(do_sample=True, num_return_sequences=2, suppress_tokens=list(range(150)))
    before = checks.state_of(model)
    assert torch.equal(crg.effects(model, **INPUTS).token, model(**INPUTS).logits[:, -1].argmax(-1))
    assert checks.state_of(model) == before


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_the_traces_gates_set_by_hand_give_the_gated_logits(name):
    model, inputs = tiny.model(name), tiny.inputs(name, tiny.PADDED)
    output = checks.gated(model, inputs, 1, {"layers": (0, 3)})
    with crg.gated(model, text=output.routes.gates[:, 0]):
        assert checks.relative_error(model(**inputs).logits[:, -1], output.logits[0]) < 1e-5


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
@pytest.mark.parametrize("name", ["llava", "llava_next"])
def test_decode_steps_on_the_kernels_equal_one_gated_forward(name, options):
    model, inputs = tiny.model(name), tiny.inputs(name, tiny.PADDED)
    with crg.gated(model, visual=torch.rand(SHAPE), text=0.7, positions="all"):
        output = checks.stock(model, inputs, 6, **options)
        ids = output.sequences[:, :-1]
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
        whole = model(**inputs | {"input_ids": ids, "attention_mask": mask}).logits[:, -6:]
    assert checks.relative_error(checks.logits_of(output), whole) < 1e-5


def test_with_the_visual_route_off_the_image_has_no_say_in_the_values():
    model = tiny.model(num_hidden_layers=1)
    model.get_decoder().layers[0].self_attn.k_proj.weight.zero_()  # Nor then in the attention weights.
    with crg.gated(model, visual=0):
        logits = [
            model(**INPUTS | {"pixel_values": x * INPUTS["pixel_values"]}).logits[:, -1] for x in (1, -1)
        ]
    torch.testing.assert_close(*logits)


def test_misuse_is_explained():
    model = tiny.model()
    with (
        pytest.raises(crg.InputError, match=r"\[3\] and \[\] do not broadcast"),
        crg.gated(model, torch.ones(3)),
    ):
        pass
    cache = checks.with_cache(checks.cache_of(model(**INPUTS, use_cache=True)))
    with pytest.raises(crg.InputError, match="visual_mask="), crg.gated(model):
        model(input_ids=torch.tensor([[9], [9]]), **cache)
    with (
        crg.enable(model, preset="paper"),
        crg.gated(model),
        pytest.raises(crg.UnsupportedError, match="one or the other"),
    ):
        model.generate(**INPUTS)


def test_each_cache_in_a_block_keeps_its_own_routes():
    model, token = tiny.model(), torch.tensor([[9]])

    def step_after(*prompts):
        with crg.gated(model, visual=0.2):
            outputs = [model(**tiny.inputs(rows=[row]), use_cache=True) for row in prompts]
            return model(input_ids=token, **checks.with_cache(checks.cache_of(outputs[0]))).logits

    assert torch.equal(step_after("itttt", "ttttti"), step_after("itttt"))


def test_what_would_leave_the_gates_unused_is_refused():
    model = tiny.model()
    with crg.gated(model, visual=0):
        model(**INPUTS)
        with pytest.raises(crg.InputError, match="call the model itself"):
            model.forward(**INPUTS)
        with pytest.raises(crg.InputError, match="padded on the right"):
            model(**INPUTS | {name: INPUTS[name].flip(1) for name in ("input_ids", "attention_mask")})
        model.train().gradient_checkpointing_enable()
        with pytest.raises(crg.UnsupportedError, match="gradient checkpointing"):
            model(**INPUTS)
