import pytest
import torch
from transformers import LogitsProcessor, StoppingCriteria

from crg_kernels.meter import Meter
from tests import checks, tiny


@pytest.fixture(scope="module")
def model():
    model = tiny.model()
    model.lm_head.weight *= 4  # Margins on both sides of the threshold, as in a trained model.
    return model


@pytest.mark.parametrize("rows", [tiny.ONE, tiny.PADDED, ("tit", "ttt", "itt")], ids=len)
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3}], ids=len
)
@checks.over_both_main_methods
def test_every_window_gives_the_same_bits(method, model, rows, options):
    def run(lookahead):
        inputs = tiny.inputs(rows=rows)
        torch.manual_seed(1)
        return checks.gated(model, inputs, 40, {"lookahead": lookahead, "backend": "cpu"}, **options)

    expected = run(0)
    if not options:
        checks.assert_same(expected, checks.reference(model, tiny.inputs(rows=rows), 40))
    for lookahead in (1, 2, 5, 64, "auto"):
        got = run(lookahead)
        checks.assert_identical(got, expected)
        assert torch.equal(got.routes.visual, expected.routes.visual)
        assert torch.equal(checks.cache_of(got).layers[3].keys, checks.cache_of(expected).layers[3].keys)


def test_lookahead_saves_sweeps_and_drops_drafts(model):
    def counts(lookahead):
        with Meter(torch.device("cpu")).recording() as meter:
            checks.gated(model, tiny.inputs(), 60, {"lookahead": lookahead}, output_routes=False)
        return meter.counts

    literal, ahead = counts(0), counts("auto")
    assert (literal["whole_sweeps"], literal["upper_sweeps"]) == (60, 120)
    assert ahead["upper_sweeps"] < 45
    assert ahead["whole_sweeps"] > 60  # Some drafts were probed in vain, so the tests here cover that.
    assert ahead["changed"] == literal["changed"] > 0


@pytest.mark.parametrize("sampler", [{"top_k": 1}, {"top_p": 1e-3}, {"temperature": 1e-4}], ids=str)
@checks.over_both_main_methods
def test_a_sampler_that_is_greedy_in_effect_takes_greedy_sweeps(method, model, sampler):
    def counts(**options):
        with Meter(torch.device("cpu")).recording() as meter:
            checks.gated(model, tiny.inputs(), 60, output_routes=False, **options)
        return meter.counts

    assert counts(do_sample=True, **sampler) == counts()


def test_a_users_processor_criterion_and_streamer_see_each_emitted_position_once(model):
    seen = {"processor": [], "criterion": [], "streamer": []}

    class Processor(LogitsProcessor):
        def __call__(self, ids, scores):
            seen["processor"].append((ids, scores.clone()))
            scores[:, 50 + len(seen["processor"])] += 100 * (len(seen["processor"]) % 7 == 0)  # In place.
            return scores

    class Criterion(StoppingCriteria):
        def __call__(self, ids, scores):
            seen["criterion"].append(ids)
            return torch.tensor([len(seen["criterion"]) == 30])

    class Streamer:
        put = staticmethod(seen["streamer"].append)
        end = staticmethod(lambda: seen["streamer"].append("end"))

    inputs = tiny.inputs()
    length = inputs["input_ids"].shape[1]
    got = checks.gated(
        model,
        inputs,
        60,
        logits_processor=[Processor()],
        stopping_criteria=[Criterion()],
        streamer=Streamer(),
    )
    ids = got.sequences[0].tolist()
    assert len(ids) == length + 30
    assert ids[length + 6] == 57
    assert [x[0].tolist() for x, _ in seen["processor"]] == [ids[: length + n] for n in range(30)]
    assert torch.equal(torch.stack([x for _, x in seen["processor"]], 1), checks.logits_of(got))
    assert [x[0].tolist() for x in seen["criterion"]] == [ids[: length + n + 1] for n in range(30)]
    assert [x.tolist() for x in seen["streamer"][:-1]] == [
        [ids[:length]],
        *([token] for token in ids[length:]),
    ]
    assert seen["streamer"][-1] == "end"


def test_a_long_answer_outgrows_the_first_cache(model):
    inputs = tiny.inputs(rows=tiny.PADDED)
    got = checks.gated(model, inputs, 600)
    checks.assert_identical(got, checks.gated(model, inputs, 600, {"lookahead": 0}))
    ids = got.sequences[:, :-5]
    tail = checks.reference(model, inputs | {"input_ids": ids, "attention_mask": (ids != tiny.PAD).long()}, 5)
    assert torch.equal(got.sequences, tail.sequences)


@pytest.mark.parametrize("batch", [4, 8])
def test_lookahead_saves_sweeps_in_a_batch(model, batch):
    def sweeps(lookahead):
        with Meter(torch.device("cpu")).recording() as meter:
            inputs = tiny.inputs(rows=["ttit"] * batch)
            checks.gated(model, inputs, 60, {"lookahead": lookahead}, output_routes=False)
        return meter.counts["whole_sweeps"] + meter.counts["upper_sweeps"]

    assert sweeps("auto") < sweeps(0) == 180
