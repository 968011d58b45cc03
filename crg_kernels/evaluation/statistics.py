"""Paired intervals, from resampling whole images."""

import warnings
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
_DETECTABLE_SPREADS = NormalDist().inv_cdf(0.975) + NormalDist().inv_cdf(0.8)


class Difference(NamedTuple):
    value: float
    low: float  # The 95% interval.
    high: float

    @property
    def clear(self) -> bool:
        """Whether it is distinguishable from zero."""
        return self.low > 0 or self.high < 0


class Estimate(NamedTuple):
    values: dict[str, float]
    replicates: dict[str, np.ndarray]

    def interval(self, name: str) -> Difference:
        return _with_interval(self.values[name], self.replicates[name])

    def minus(self, other: "Estimate", name: str) -> Difference:
        """Paired, as both were drawn from the same images with the same seed."""
        return _with_interval(
            self.values[name] - other.values[name], self.replicates[name] - other.replicates[name]
        )

    def detectable(self, other: "Estimate", name: str) -> float:
        """The smallest true difference that these data would show as clear four times in five."""
        with warnings.catch_warnings(action="ignore"):  # An undefined metric gives NaN, as it should.
            spread = np.nanstd(self.replicates[name] - other.replicates[name])
        return float(_DETECTABLE_SPREADS * spread)


def estimate(
    metrics: Callable[[np.ndarray], dict[str, float]], images: Sequence[object] | np.ndarray, seed: int = 0
) -> Estimate:
    """`metrics` takes indices of rows, and `images` names each row's image. One image gives no interval."""
    from scipy import stats  # Scoring alone must work without it.

    _, image_of = np.unique(np.array(images), return_inverse=True)
    rows, count = np.arange(len(image_of)), image_of.max() + 1
    values = metrics(rows)

    def statistic(drawn: np.ndarray) -> np.ndarray:
        found = metrics(rows.repeat(np.bincount(drawn, minlength=count)[image_of]))
        return np.array([found.get(name, np.nan) for name in values])

    replicates = np.full((len(values), 1), np.nan)
    if count > 1:
        with warnings.catch_warnings(action="ignore"):  # They concern its own interval, of undefined metrics.
            replicates = stats.bootstrap(
                (np.arange(count),),
                statistic,
                n_resamples=RESAMPLES,
                vectorized=False,
                method="percentile",
                rng=seed,
            ).bootstrap_distribution
    return Estimate(values, dict(zip(values, replicates, strict=True)))


def _with_interval(value: float, replicates: np.ndarray) -> Difference:
    known = replicates[~np.isnan(replicates)]
    low, high = np.percentile(known, [2.5, 97.5]) if len(known) else (np.nan, np.nan)
    return Difference(value, float(low), float(high))
