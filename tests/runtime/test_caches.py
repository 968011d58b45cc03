import pytest
import torch
import transformers

import crg_kernels as crg
from tests import checks, tiny

KINDS = [("llava", "fused"), ("llava", "general"), ("llava_next", "fused"), ("qwen2_5_vl", "fused")]
KINDS += [
    ("qwen2_5_vl", "general"),
    ("gemma3", "fused"),
    ("gemma3", "general"),
    *[(name, decoder) for name in ("qwen3_5", "lfm2_vl") for decoder in checks.DECODERS],
]
PER_TOKEN = {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}


def continued(inputs, ids):
    """`inputs` for a longer sequence whose new part is text."""
    added = ids.shape[1] - inputs["input_ids"].shape[1]
    grown = {
        k: torch.nn.functional.pad(inputs[k], (0, added), value=v)
        for k, v in PER_TOKEN.items()
        if k in inputs
    }
    return inputs | grown | {"input_ids": ids}


def second_turn(inputs, first):
    return continued(
        inputs, torch.cat([first.sequences, torch.tensor([[30, 31, 32]] * len(first.sequences))], 1)
    )


def text_part(inputs):
    return {name: value for name, value in inputs.items() if name == "input_ids" or name in PER_TOKEN}


@pytest.mark.parametrize(("name", "decoder"), KINDS)
def test_the_returned_cache_is_the_ungated_one_of_the_emitted_tokens(name, decoder):
    model, inputs = tiny.model(name), tiny.inputs(name)
    output = checks.gated(model, inputs, 12, {"decoder": decoder})
    expected = checks.cache_of(model(**continued(inputs, output.sequences[:, :-1]), use_cache=True))
    cache = checks.cache_of(output)
    assert cache.get_seq_length() == output.sequences.shape[1] - 1
    for ours, theirs in zip(cache.layers, expected.layers, strict=True):
        for part in ("keys", "values", "conv_states", "recurrent_states"):
            torch.testing.assert_close(
                getattr(ours, part, None), getattr(theirs, part, None), atol=1e-4, rtol=1e-4
            )
        assert not getattr(getattr(ours, "keys", None), "requires_grad", False)


@pytest.mark.parametrize("whole", [True, False], ids=["whole ids", "new ids only"])
@pytest.mark.parametrize(("name", "decoder"), KINDS)
@checks.over_both_main_methods
def test_a_later_turn_reuses_the_cache(method, name, decoder, whole):
    model, inputs, settings = tiny.model(name), tiny.inputs(name, tiny.PADDED), {"decoder": decoder}
    first = checks.gated(model, inputs, 4, settings)
    checks.gated(model, tiny.inputs(name, ["iit"]), 1, settings)  # It overwrites Qwen's position offset.
    turn, cache = second_turn(inputs, first), checks.cache_of(first)
    later = text_part(turn)
    if not whole:
        later = {k: v if k == "attention_mask" else v[:, cache.get_seq_length() :] for k, v in later.items()}
    got = checks.gated(model, later | checks.with_cache(cache), 6, settings)
    checks.assert_same(got, checks.reference(model, turn, 6))


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl"])
@checks.over_both_main_methods
def test_a_later_turn_brings_another_image(method, name):
    model, both = tiny.model(name), tiny.inputs(name, ["tittitt"])
    cut, half = tiny.FAMILIES[name].tokens + 5, len(both["pixel_values"]) // 2
    start = {k: v[:, :cut] for k, v in text_part(both).items()} | {
        "pixel_values": both["pixel_values"][:half]
    }
    rest = both | {"pixel_values": both["pixel_values"][half:]}
    if "image_grid_thw" in both:
        start["image_grid_thw"] = rest["image_grid_thw"] = both["image_grid_thw"][:1]
    cache = checks.cache_of(checks.gated(model, start, 1))
    checks.assert_same(
        checks.gated(model, rest | checks.with_cache(cache), 5), checks.reference(model, both, 5)
    )


def test_a_cache_of_unknown_origin_needs_the_whole_conversation():
    model, inputs = tiny.model(), tiny.inputs()
    first = checks.stock(model, inputs, 2)
    turn, cache = second_turn(inputs, first), checks.cache_of(first)
    later = text_part(turn) | checks.with_cache(cache)
    with pytest.raises(crg.InputError, match="input_ids of the whole conversation"):
        checks.gated(model, later | {"input_ids": turn["input_ids"][:, -4:]})
    with pytest.raises(crg.InputError, match="at least one token that the cache lacks"):
        checks.gated(model, text_part(inputs) | checks.with_cache(cache))
    checks.assert_same(checks.gated(model, later), checks.reference(model, turn))


@pytest.mark.parametrize(("name", "decoder"), [*KINDS, ("paligemma", "auto"), ("gemma4", "auto")])
@checks.over_both_main_methods
def test_a_static_cache_changes_nothing_even_past_the_window(method, name, decoder):
    model, inputs = tiny.model(name), tiny.inputs(name, tiny.PADDED)
    got = checks.gated(model, inputs, 10, {"decoder": decoder}, cache_implementation="static")
    checks.assert_same(got, checks.reference(model, inputs, 10))


@pytest.mark.parametrize("decoder", checks.DECODERS)
def test_a_users_static_cache_serves_two_turns_under_inference_mode(decoder):
    model, inputs = tiny.model("llava_next"), tiny.inputs("llava_next")
    with torch.inference_mode():
        cache = checks.with_cache(transformers.StaticCache(model.config, 64))
        turn = second_turn(inputs, checks.gated(model, inputs | cache, 4, {"decoder": decoder}))
        got = checks.gated(model, text_part(turn) | cache, 5, {"decoder": decoder})
    checks.assert_same(got, checks.reference(model, {k: v.clone() for k, v in turn.items()}, 5))


def test_a_static_cache_that_is_too_small_is_refused_before_decoding():
    model, inputs = tiny.model(), tiny.inputs()
    cache = transformers.StaticCache(model.config, inputs["input_ids"].shape[1] + 2)
    with pytest.raises(crg.InputError, match="max_cache_len"):
        checks.gated(model, inputs | checks.with_cache(cache), 10)


@pytest.mark.parametrize("decoder", checks.DECODERS)
@checks.over_every_method
def test_use_cache_false_gives_the_same_and_returns_no_cache(method, decoder):
    model, inputs = tiny.model(), tiny.inputs()
    got = checks.gated(model, inputs, 5, {"decoder": decoder}, use_cache=False)
    checks.assert_same(got, checks.reference(model, inputs, 5))
    assert crg.models.caches.CACHE_KEY not in got


@pytest.mark.parametrize("decoder", checks.DECODERS)
def test_inputs_embeds_with_a_visual_mask(decoder):
    model, inputs, seen = tiny.model(), tiny.inputs(rows=tiny.PADDED), {}
    with model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True
    ):
        model(**inputs)
    embedded = {"inputs_embeds": seen["inputs_embeds"], "attention_mask": inputs["attention_mask"]}
    got = checks.gated(
        model, embedded, 6, {"decoder": decoder}, visual_mask=inputs["input_ids"] == tiny.IMAGE
    )
    checks.assert_same(got, checks.reference(model, inputs, 6))
    with pytest.raises(crg.InputError, match="Pass visual_mask="):
        checks.gated(model, embedded)


@pytest.mark.parametrize("name", ["llava", "llava_next", "qwen2_5_vl"])
@pytest.mark.parametrize("order", [[1, 0], [1], [0, 0, 1]], ids=str)
@checks.over_both_main_methods
def test_a_caches_history_follows_its_rows(method, name, order):
    model, inputs = tiny.model(name), tiny.inputs(name, ["titit", "ttit"])
    first = checks.gated(model, inputs, 3)
    turn, cache = second_turn(inputs, first), checks.cache_of(first)
    cache.reorder_cache(torch.tensor(order))
    later = {k: v[order] if k == "attention_mask" else v[order, -4:] for k, v in text_part(turn).items()}
    got = checks.gated(model, later | checks.with_cache(cache), 4)
    assert torch.equal(got.sequences[:, -4:], checks.reference(model, turn, 4).sequences[order, -4:])


def test_a_cropped_cache_keeps_its_history_and_a_refilled_one_loses_it():
    model, inputs = tiny.model("qwen2_5_vl"), tiny.inputs("qwen2_5_vl")
    first = checks.gated(model, inputs, 5)
    cache = checks.cache_of(first)
    cache.crop(-5)
    last = model.get_input_embeddings()(inputs["input_ids"][:, -1:])
    later = {"attention_mask": inputs["attention_mask"], "visual_mask": inputs["input_ids"] == tiny.IMAGE}
    later |= {
        "inputs_embeds": torch.nn.functional.pad(last, (0, 0, cache.get_seq_length(), 0))
    } | checks.with_cache(cache)
    checks.gated(model, tiny.inputs("qwen2_5_vl", ["iit"]), 1)
    checks.assert_same(checks.gated(model, later, 5), first)
    cache.crop(-cache.get_seq_length())
    other = tiny.inputs("qwen2_5_vl", ["it"])
    turn = second_turn(other, checks.stock(model, other | checks.with_cache(cache), 2))
    with pytest.raises(crg.InputError, match="image_grid_thw, or position_ids"):
        checks.gated(model, text_part(turn) | checks.with_cache(cache))
    del turn["pixel_values"]
    expected = checks.reference(model, turn | {"pixel_values": other["pixel_values"]})
    checks.assert_same(checks.gated(model, turn | checks.with_cache(cache)), expected)


def test_a_cache_of_another_batch_size_is_refused():
    model, inputs = tiny.model(), tiny.inputs()
    first = checks.gated(model, inputs, 2)
    later = text_part(second_turn(inputs, first)) | checks.with_cache(checks.cache_of(first))
    with pytest.raises(crg.InputError, match="holds 1 sequences and the call needs 2"):
        checks.gated(model, later, do_sample=True, num_return_sequences=2)
