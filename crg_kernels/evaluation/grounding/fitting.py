"""Fits a calibration, and says how good it is on photos that it was not fitted to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from crg_kernels.errors import InputError
from crg_kernels.evaluation import controls
from crg_kernels.evaluation.benchmarks.base import Answer, Columns, Item, percent, taken
from crg_kernels.evaluation.benchmarks.shared import auroc
from crg_kernels.evaluation.statistics import Estimate, estimate
from crg_kernels.evaluation.study import Study
from crg_kernels.explain.calibration import Calibration
from crg_kernels.explain.words import without_sentences

_FOLDS = 5
_FEWEST = 10  # Photos with an invented object, and with a real one.
_HEADS_C = 0.003  # There are more heads than invented words, so the weights are held near 0.
_CAUGHT = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_BASE = "position + probability"


class Fit:
    """`words` are the rows of a `Witness`. Every score here comes from a fit that did not see its photo."""

    def __init__(self, words: Columns) -> None:
        invented = words.get("invented", np.zeros(0, bool))
        counts = (
            [len(set(words["image"][rows])) for rows in (invented, words["thing"] & ~invented)]
            if words
            else [0, 0]
        )
        if min(counts) < _FEWEST:
            raise InputError(
                f"{counts[0]} captions name an invented object and {counts[1]} a real one, and a calibration "
                f"needs {_FEWEST} of each. Use more photos."
            )
        self._words, self._heads = words, np.sqrt(words["shares"].reshape(len(invented), -1))
        self._tasks = ((words["new"], words["thing"]), (words["thing"], invented))
        thing, self._doubt = (self._held_out(self._heads, *task, _HEADS_C) for task in self._tasks)
        self._risk = np.where(words["new"], expit(thing) * expit(self._doubt), 0)

    def _held_out(self, features: np.ndarray, rows: np.ndarray, target: np.ndarray, c: float) -> np.ndarray:
        """Log-odds for all words, from fits to these rows."""
        found = np.zeros(len(rows))
        for train, test in GroupKFold(_FOLDS).split(features, groups=self._words["image"]):
            train = train[rows[train]]
            found[test] = _fitted(features[train], target[train], c).decision_function(features[test])
        return found

    def threshold(self, caught: float) -> float:
        """The one that marks this share of the invented objects."""
        return max(float(np.quantile(self._risk[self._words["invented"]], 1 - caught)), 1e-6)

    def calibration(self, model: str, caught: float) -> Calibration:
        fits = [_fitted(self._heads[rows], target[rows], _HEADS_C) for rows, target in self._tasks]
        weights = np.stack([fit[1].coef_[0] / fit[0].scale_ for fit in fits])
        biases = [fit[1].intercept_[0] - w @ fit[0].mean_ for fit, w in zip(fits, weights, strict=True)]
        shape = (2, *self._words["shares"].shape[1:])
        return Calibration(
            model,
            torch.tensor(weights).float().view(shape),
            torch.tensor(biases).float(),
            self.threshold(caught),
        )

    def aurocs(self) -> dict[str, Any]:
        """For invented objects among first mentions."""
        words, (things, invented) = self._words, self._tasks[1]
        scores = {name: -words[name] for name in ("probability", "var", "grounding")} | {
            "position": words["position"]
        }
        scores |= {"doubt": self._doubt, "thing × doubt": self._risk}
        base = [np.log1p(words["position"]), np.log(words["probability"] + 1e-12)]
        for name, more in {
            _BASE: [],
            **{f"{_BASE} + {x}": [scores[x]] for x in ("grounding", "doubt")},
        }.items():
            scores[name] = self._held_out(np.stack(base + more, 1), things, invented, 1.0)
        scores, invented = taken(scores, things), invented[things]

        def metrics(rows: np.ndarray) -> dict[str, float]:
            found = {name: auroc(score[rows], invented[rows]) for name, score in scores.items()}
            return found | {
                f"gain from {x}": found[f"{_BASE} + {x}"] - found[_BASE] for x in ("grounding", "doubt")
            }

        return intervals(estimate(metrics, words["image"][things]))

    def marks(self, caught: float) -> dict[str, Any]:
        """What the threshold marks, in percent."""
        columns = {name: self._words[name] for name in ("thing", "invented")} | {
            "marked": self._risk >= self.threshold(caught)
        }

        def metrics(rows: np.ndarray) -> dict[str, float]:
            thing, invented, marked = taken(columns, rows).values()
            return {
                "invented objects marked": percent(marked & invented, invented),
                "real objects marked": percent(marked & thing & ~invented, thing & ~invented),
                "other new words marked": percent(marked & ~thing, ~thing),
                "precision among objects": percent(marked & invented, marked & thing),
                "precision among all marks": percent(marked & invented, marked),
            }

        return intervals(estimate(metrics, self._words["image"]))

    def curves(
        self, study: Study, items: Sequence[Item], captions: Sequence[Answer]
    ) -> dict[str, list[dict[str, float]]]:
        """CHAIR's metrics as more sentences are dropped, and as captions are cut shorter."""
        words = self._words

        def dropped(caught: float) -> list[Answer]:
            marked = self._risk >= self.threshold(caught)
            starts = (words["start"][marked & (words["image"] == item.image)] for item in items)
            return [
                x._replace(text=without_sentences(x.text, list(at)))
                for x, at in zip(captions, starts, strict=True)
            ]

        def measured(answers: Sequence[Answer]) -> dict[str, float]:
            found = study.benchmark.metrics(study.benchmark.tally(items, answers))
            return {name: found[name] for name in ("chair_i_distinct", "recall", "length")}

        whole = measured(captions)
        limits = (round(whole["length"] * (1 - share)) for share in _CAUGHT)
        return {
            "dropping": [{"caught": 0} | whole, *({"caught": x} | measured(dropped(x)) for x in _CAUGHT)],
            "cutting": [whole, *(measured([controls.cut(x, limit) for x in captions]) for limit in limits)],
        }


def swap_check(own: Columns, other: Columns) -> dict[str, Any]:
    """Grounding, in percent, of the same captions' real objects under their own photos and under others."""
    real = own["thing"] & ~own["invented"]
    right, wrong = own["grounding"][real], other["grounding"][real]

    def metrics(rows: np.ndarray) -> dict[str, float]:
        a, b = right[rows], wrong[rows]
        return {
            "own photo": 100 * a.mean(),
            "another photo": 100 * b.mean(),
            "difference": 100 * (b - a).mean(),
            "share that fell": percent(b < a, len(a)),
        }

    return intervals(estimate(metrics, own["image"][real])) if real.any() else {}


def intervals(found: Estimate) -> dict[str, Any]:
    return {name: found.interval(name)._asdict() for name in found.values}


def _fitted(features: np.ndarray, target: np.ndarray, c: float) -> Pipeline:
    return make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=1000)).fit(features, target)
