import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from crg_kernels.evaluation import controls, tuning
from crg_kernels.evaluation.benchmarks.base import Answer, Item
from crg_kernels.evaluation.benchmarks.shared import auroc
from crg_kernels.evaluation.statistics import estimate

NOISE = np.random.default_rng(0).normal(size=200)


def mean_of(values, images):
    return estimate(lambda rows: {"mean": values[rows].mean()}, images)


def test_intervals_are_paired_and_resample_whole_images():
    plain = mean_of(NOISE, range(200))
    width = np.ptp(plain.interval("mean")[1:])
    assert width == pytest.approx(2 * 1.96 * NOISE.std() / 200**0.5, rel=0.1)
    assert np.ptp(mean_of(NOISE.repeat(6), np.arange(200).repeat(6)).interval("mean")[1:]) == pytest.approx(
        width
    )
    shifted = mean_of(NOISE + 0.01, range(200)).minus(plain, "mean")
    assert shifted == pytest.approx((0.01, 0.01, 0.01))
    assert shifted.clear
    assert not mean_of(NOISE[::-1], range(200)).minus(plain, "mean").clear


def test_auroc_counts_ties_as_scikit_learn_does():
    truth = NOISE + NOISE[::-1] > 0
    assert auroc(NOISE.round(), truth) == pytest.approx(100 * roc_auc_score(truth, NOISE.round()))


def test_the_bias_control_matches_the_yes_rate_and_the_cut_control_the_length():
    questions = [Item(str(n), "", "", True, "") for n in range(3)]
    greedy = [Answer("No", margin=margin) for margin in (-3, -1, -2)]
    biased = controls.biased(questions, greedy, [Answer("Yes"), Answer("No"), Answer("Yes")], "Yes".__eq__)
    assert [answer.text for answer in biased] == ["No", "Yes", "Yes"]
    captions = [Item(str(n), "", "", None, "") for n in range(2)]
    cut = controls.shortened(captions, [Answer("a b c d e"), Answer("a")], [Answer("a b"), Answer("a b")])
    assert [answer.text.strip() for answer in cut] == ["a b c", "a"]


@pytest.mark.parametrize(("rate", "recall", "wins"), [(10, 50, True), (13, 50, False), (10, 47, False)])
def test_a_trial_wins_only_by_a_detectable_gain_that_costs_no_recall(rate, recall, wins):
    usual = {"metrics": {tuning.METRIC: 15, "recall": 50, "repetition": 2}}
    trial = {"metrics": {tuning.METRIC: rate, "recall": recall, "repetition": 2}}
    assert tuning.verdict({"greedy": usual, "default": usual, "trial": trial}, "trial", 3)[0] is wins


@pytest.mark.parametrize(
    ("detectable", "recall", "chosen"), [(3, 50, True), (6, 50, False), (3, 47, False), (0, 50, False)]
)
def test_a_tuned_setting_needs_a_detectable_gain_and_no_harm(detectable, recall, chosen):
    plain = {"metrics": {tuning.METRIC: 15, "recall": 50, "repetition": 2}}
    best = {"metrics": plain["metrics"] | {tuning.METRIC: 10, "recall": recall}}
    wins, said = tuning.verdict({"greedy": plain, "default": plain, "best": best}, "best", detectable)
    assert wins is chosen
    assert (f"detected is {detectable:.1f} points" in said) is (detectable > 0)
