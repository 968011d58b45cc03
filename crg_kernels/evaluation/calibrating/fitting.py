"""Fits a calibration, and says how good it is on photos that it was not fitted to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from crg_kernels.errors import InputError
from crg_kernels.evaluation import controls
from crg_kernels.evaluation.benchmarks.base import Answer, Columns, Item, percent, taken
from crg_kernels.evaluation.benchmarks.shared import auroc
from crg_kernels.evaluation.statistics import Estimate, estimate
from crg_kernels.evaluation.study import Study
from crg_kernels.explain.calibration import Calibration, risk
from crg_kernels.explain.words import without_sentences

_FOLDS = 5
_FEWEST = 10  # Photos with an invented object, and with a real one.
_HEADS_C = 0.003  # There are more heads than invented words, so the weights are held near 0.
_WORDS_ALPHA = 1000.0
_CAUGHT = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_BASE = "position + probability"


class Fit:
    """`words` are the rows of `word_rows`. Every score here comes from a fit that did not see its photo."""

    def __init__(self, words: Columns) -> None:
        invented = words.get("invented", np.zeros(0, bool))
        counts = [0, 0]
        if words:
            counts = [len(set(words["image"][rows])) for rows in (invented, words["thing"] & ~invented)]
        if min(counts) < _FEWEST:
            raise InputError(
                f"{counts[0]} captions name an invented object and {counts[1]} a real one, and a calibration "
                f"needs {_FEWEST} of each. Use more photos."
            )
        self._words, self._heads = words, np.sqrt(words["shares"].reshape(len(invented), -1))
        self._doubt, self._risk = np.zeros((2, len(invented)))
        self._folds = list(GroupKFold(_FOLDS).split(invented, groups=words["image"]))
        for train, test in self._folds:
            features = (torch.from_numpy(words[name][test]) for name in ("embedding", "shares"))
            thing, self._doubt[test] = self._fit(train).chances(*features).T.numpy()
            self._risk[test] = risk(thing, self._doubt[test]) * words["new"][test]

    def _fit(self, rows: np.ndarray, model: str = "", threshold: float = 1.0) -> Calibration:
        heads = self._heads[rows]
        new, thing, invented, embedding = (
            self._words[name][rows] for name in ("new", "thing", "invented", "embedding")
        )
        # The embeddings learn from the heads. Given the labels, they would memorise the list of classes.
        likeness = _fitted(heads[new], thing[new], _HEADS_C).decision_function(heads[new])
        smoothed = make_pipeline(StandardScaler(), Ridge(_WORDS_ALPHA)).fit(embedding[new], likeness)
        # Real objects are the most like objects. The score should be high already for the invented ones.
        contrasted = new & (invented | ~thing)
        scale = LogisticRegression(class_weight="balanced")
        scale.fit(smoothed.predict(embedding[contrasted])[:, None], invented[contrasted])
        weights = _weights(smoothed) * scale.coef_.item()
        weights[-1] += scale.intercept_.item()
        return Calibration(
            model, weights, _weights(_fitted(heads[thing], invented[thing], _HEADS_C)), threshold
        )

    def _held_out(self, features: np.ndarray) -> np.ndarray:
        """The log-odds that an object is invented, for all words."""
        found = np.zeros(len(features))
        for train, test in self._folds:
            train = train[self._words["thing"][train]]
            fit = _fitted(features[train], self._words["invented"][train], 1.0)
            found[test] = fit.decision_function(features[test])
        return found

    def threshold(self, caught: float) -> float:
        """The one that marks this share of the invented objects."""
        return max(float(np.quantile(self._risk[self._words["invented"]], 1 - caught)), 1e-6)

    def calibration(self, model: str, caught: float) -> Calibration:
        fitted = self._fit(np.arange(len(self._risk)), model, self.threshold(caught))
        sizes = self._words["visual_tokens"]
        return replace(fitted, visual_tokens=(int(sizes.min()), int(sizes.max())))

    def aurocs(self) -> dict[str, Any]:
        """For invented objects among first mentions."""
        words, things = self._words, self._words["thing"]
        scores = {name: -words[name] for name in ("probability", "var", "grounding")}
        scores["position"] = words["position"]
        scores |= {"doubt": logit(self._doubt.clip(1e-9, 1 - 1e-9)), "risk": self._risk}
        base = [np.log1p(words["position"]), np.log(words["probability"] + 1e-12)]
        scores[_BASE] = self._held_out(np.stack(base, 1))
        for name in ("grounding", "doubt"):
            scores[f"{_BASE} + {name}"] = self._held_out(np.stack([*base, scores[name]], 1))
        scores, invented = taken(scores, things), words["invented"][things]

        def metrics(rows: np.ndarray) -> dict[str, float]:
            found = {name: auroc(score[rows], invented[rows]) for name, score in scores.items()}
            return found | {
                f"gain from {x}": found[f"{_BASE} + {x}"] - found[_BASE] for x in ("grounding", "doubt")
            }

        return intervals(estimate(metrics, words["image"][things]))

    def marks(self, caught: float) -> dict[str, Any]:
        """What the threshold marks, in percent."""
        columns = {name: self._words[name] for name in ("thing", "invented")}
        columns["marked"] = self._risk >= self.threshold(caught)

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


def _weights(fit: Pipeline) -> torch.Tensor:
    """For features that are not standardised, with the bias last."""
    weights = fit[1].coef_.ravel() / fit[0].scale_
    return torch.tensor(np.append(weights, fit[1].intercept_ - weights @ fit[0].mean_)).float()


def _fitted(features: np.ndarray, target: np.ndarray, c: float) -> Pipeline:
    return make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=1000)).fit(features, target)
