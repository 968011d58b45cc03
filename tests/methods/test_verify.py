"""Verify, on random models that are made to talk of things in short sentences."""

import pytest
import torch
from transformers import LogitsProcessor, RepetitionPenaltyLogitsProcessor

import crg_kernels as crg
from crg_kernels import evaluation, jobs
from crg_kernels.models import questions
from crg_kernels.text.things import find_things, first_claims
from tests import albums, checkpoint, checks, tiny

THINGS = "bus car cup hat hen jar kite lamp map mug net oven pan pig pot rug sofa tent van wall".split()  # noqa: SIM905
PROCESSOR = checkpoint.processor([*THINGS, "and", "a", "is"])
TOKENIZER = PROCESSOR.tokenizer
SETTINGS = {"processor": PROCESSOR, "config": crg.CRGConfig(bar=2)}
STEPS = 24
PENALTY = 1.3  # Without it, a random model names one thing over and over.
GRAMMAR = [["▁a", "▁the"], [f"▁{thing}" for thing in THINGS], [".", ",", "▁and", "▁of"]]  # In a circle.


@pytest.fixture(autouse=True)
def _any_reply_counts(monkeypatch):
    monkeypatch.setattr(questions, "_LEAST_MASS", 0)
    monkeypatch.setattr(crg.reference.verify, "LEAST_MASS", 0)


def talker(name="llava"):
    """The first coordinates of its hidden state hold the token's place in GRAMMAR, which no layer changes."""
    model, places = tiny.model(name), len(GRAMMAR)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings().weight
    head.weight = torch.nn.Parameter(8 * head.weight, requires_grad=False)
    for path, module in model.get_decoder().named_modules():
        if path.endswith(("o_proj", "out_proj", "down_proj")):
            module.weight[:places] = 0
        if path.endswith("v_proj"):  # So that the image counts for more.
            module.weight *= 8
    embeddings[:, :places] = head.weight[:, :places] = 0
    embeddings[:, places - 1] = 1  # Any other token is followed as the last kind is.
    for place, pieces in enumerate(GRAMMAR):
        tokens = TOKENIZER.convert_tokens_to_ids(pieces)
        embeddings[tokens, :places] = torch.eye(places)[place]
        head.weight[tokens, (place - 1) % places] = 1000
    return model


def stock(model, inputs):
    return checks.stock(model, inputs, STEPS, repetition_penalty=PENALTY).sequences


def verified(model, inputs, decoder="fused", steps=STEPS, settings=None, **options):
    options["repetition_penalty"] = PENALTY
    return checks.gated(model, inputs, steps, SETTINGS | {"decoder": decoder} | (settings or {}), **options)


@pytest.mark.parametrize("decoder", checks.DECODERS)
@pytest.mark.parametrize(
    ("name", "rows", "bar"),
    [("llava", tiny.PADDED, 2), ("qwen3_5", ("tiiit",), 16), ("gemma3", tiny.ONE, 2)],
    ids=["batch", "recurrent", "sliding"],
)
def test_it_takes_back_what_the_reference_does(name, rows, bar, decoder):
    model, inputs = talker(name), tiny.inputs(name, rows)
    got = verified(model, inputs, decoder, settings={"bar": bar})
    penalised = RepetitionPenaltyLogitsProcessor(PENALTY)
    options = {"processor": PROCESSOR, "return_dict_in_generate": True}
    options["choose"] = lambda ids, logits: penalised(ids, logits).argmax(-1)
    checks.assert_same(got, crg.reference.generate(model, inputs, crg.CRGConfig(bar=bar), STEPS, **options))
    assert any(got.taken_back)
    assert not torch.equal(got.sequences, stock(model, inputs))


def test_questions_alone_leave_the_stock_answer():
    model, inputs = talker(), tiny.inputs(rows=tiny.PADDED)
    got = verified(model, inputs, settings={"bar": -1000})
    assert torch.equal(got.sequences, stock(model, inputs))
    assert all(got.margins)


def test_lookahead_changes_no_sample():
    def sample(lookahead):
        torch.manual_seed(0)
        return verified(model, inputs, settings={"lookahead": lookahead}, do_sample=True)

    model, inputs = talker(), tiny.inputs(rows=tiny.PADDED)
    checks.assert_identical(got := sample("auto"), sample(0))
    assert any(got.taken_back)


@pytest.mark.parametrize("decoder", checks.DECODERS)
def test_streamers_criteria_and_the_cache_get_only_what_stands(decoder):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            pass

    def stop_early(ids, scores):
        return torch.tensor([ids.shape[1] == whole.sequences.shape[1] - 7])

    model, inputs, streamer = talker(), tiny.inputs(), Streamer()
    whole = verified(model, inputs, decoder)
    got = verified(model, inputs, decoder, streamer=streamer, stopping_criteria=[stop_early])
    assert whole.taken_back[0]
    assert streamer == got.sequences[0].tolist() == whole.sequences[0, :-7].tolist()
    prefilled = model(input_ids=got.sequences[:, :-1], pixel_values=inputs["pixel_values"], use_cache=True)
    keys = (checks.cache_of(output).layers[-1].keys for output in (got, prefilled))
    torch.testing.assert_close(*keys, atol=1e-4, rtol=1e-4)


def test_an_answer_that_owes_nothing_to_the_image_is_left_alone():
    model, inputs = talker(), tiny.inputs()
    for layer in model.get_decoder().layers[2:]:
        layer.self_attn.v_proj.weight.zero_()
    got = verified(model, inputs, settings={"bar": 1000})
    assert got.margins[0]
    assert torch.equal(got.sequences, stock(model, inputs))


def test_a_processor_with_a_state_sees_each_position_once_and_there_is_a_warning():
    class Counting(LogitsProcessor):
        calls = 0

        def __call__(self, ids, scores):
            self.calls += 1
            return scores

    with pytest.warns(crg.CRGWarning, match="can take nothing back"):
        verified(talker(), tiny.inputs(), logits_processor=[counting := Counting()])
    assert counting.calls == STEPS


def test_a_model_that_says_neither_yes_nor_no_loses_no_word(monkeypatch):
    monkeypatch.setattr(questions, "_LEAST_MASS", 0.5)
    with pytest.warns(crg.CRGWarning, match="neither Yes nor No"):
        assert verified(talker(), tiny.inputs()).taken_back == [[]]


@pytest.mark.parametrize("decoder", checks.DECODERS)
def test_a_job_gives_each_photo_its_own_answer_and_marks(album, decoder):
    def answers(batch_size):
        options = {
            "doubtful": "mark",
            "max_new_tokens": 20,
            "batch_size": batch_size,
            "decoder": decoder,
            "bar": 2,
        }
        records = jobs.answer(model, PROCESSOR, photos, **options)
        return [(record["text"], record.get("taken_back")) for record in records]

    model, photos = talker(), sorted(album.images.iterdir())[:3]
    model.generation_config.repetition_penalty = PENALTY
    assert (together := answers(2)) == answers(1)
    assert any(taken_back for _, taken_back in together)


@pytest.mark.parametrize("decoder", checks.DECODERS)
@pytest.mark.parametrize("name", ["llava", "qwen3_5"])
def test_a_supplied_text_gets_the_doubts_that_it_got_when_it_was_generated(name, decoder):
    model, inputs = talker(name), tiny.inputs(name)
    config, text = crg.CRGConfig(method="none", decoder=decoder), "a hen and a van. a red tent is a sofa."
    tokens = crg.models.vocabulary.answer_tokens(PROCESSOR, text)

    def scripted(row, ids):
        return [tokens[len(ids) - inputs["input_ids"].shape[1]]]

    output = checks.gated(
        model, inputs, len(tokens), SETTINGS | {"config": config}, prefix_allowed_tokens_fn=scripted
    )
    generated = crg.words(model, PROCESSOR, output)
    supplied = crg.grounding(model, PROCESSOR, inputs, text, config=config)
    doubts = [{x.text: x.doubt for x in reading.words if x.thing} for reading in (generated, supplied)]
    assert list(doubts[0]) == ["hen", "van", "tent", "sofa"]
    assert doubts[0] == pytest.approx(doubts[1], abs=1e-3)
    assert supplied.marked().count("(?)") == sum(doubt > 0.5 for doubt in doubts[1].values())


def test_a_calibration_learns_the_models_doubts_from_unlabelled_photos(tmp_path, monkeypatch):
    model, photos = talker(), albums.save(tmp_path, 24).images
    model.generation_config.repetition_penalty = PENALTY
    report = evaluation.calibrate(
        model, PROCESSOR, photos, output=tmp_path / "out", max_new_tokens=12, catch=0.9
    )
    assert report["marks"]["invented objects marked"]["value"] > 50
    monkeypatch.setattr(questions.Questions, "margins", None)  # With a calibration, nothing is asked.
    options = {"method": "none", "doubtful": "mark", "calibration": tmp_path / "out" / "calibration.json"}
    (record,) = jobs.answer(model, PROCESSOR, photos / "0.png", max_new_tokens=12, **options)
    assert record["basis"] == "calibration"
    assert "(?)" in record["text"]


def test_a_trace_shows_what_was_taken_back(album):
    model = talker()
    model.generation_config.repetition_penalty = PENALTY
    trace = crg.inspect(
        model, PROCESSOR, album.images / "0.png", "the", max_new_tokens=60, config=crg.CRGConfig(bar=20)
    )
    step, struck = next((step, text) for step, text in enumerate(trace.taken_back) if text)
    assert trace.actions[step].endswith(f"denied {struck.split()[-1]!r}.")
    assert struck.split()[-1] not in "".join(trace.reading.pieces[step:]).split()


@pytest.mark.parametrize(
    ("text", "things"),
    [
        ("A man stands by two benches, holding a hot dog.", ["a man", "any benches", "a hot dog"]),
        ("Children play near an oven with knives.", ["any children", "an oven", "any knives"]),
        ("The cat's collar and its tail face the camera.", []),
        ("The image shows a white bus at a train platform.", ["a bus", "a train platform"]),
        ("There is no dog. You could add a lamp. x = open(door)", []),
        ("It is a light color, with a lighter stripe.", ["a stripe"]),
        ("Un chien dort sur le canapé.", []),
    ],
)
def test_the_things_that_a_text_claims(text, things):
    assert [thing.with_article for thing in find_things(text) if thing.is_claimed] == things


def test_only_a_first_mention_is_a_claim_to_check():
    assert [x.text for x in first_claims("Is the dog asleep?", "Two dogs lie on a rug. The rug is red.")] == [
        "rug"
    ]
