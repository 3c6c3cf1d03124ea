"""The statistics of a fit, worked out from its data only when they are asked for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from gradfit.core.cost import Array
from gradfit.core.doubled import Doubled
from gradfit.core.factor import column_norms
from gradfit.core.rounding import FINAL_LOSS
from gradfit.data.blocks import add, fold, shifted
from gradfit.data.compressed import Compressed
from gradfit.data.compression import compress_rows
from gradfit.data.moments import column_moments
from gradfit.data.rows import Rows
from gradfit.data.streams import Stream
from gradfit.limits import MAX_FALLBACK_COLUMNS
from gradfit.solve.refinement import exact_mean_squares, mean_squares, sliced_design
from gradfit.solve.whitening import Whitening, whiten

_CHANGED = "the data has changed since the fit"


class Quality(NamedTuple):
    """For each target. NaN where unknown."""

    mean_square: np.ndarray  # of the residuals, weighted
    r_squared: np.ndarray


class Uncertainty(NamedTuple):
    """The covariance of theta is `root @ root.T` times mean_square / (rows - rank)."""

    caveat: str | None  # why there is none
    rank: int = 0
    weight: float = np.nan
    scales: np.ndarray | None = None  # the norms of root's rows; NaN for an undetermined parameter
    root: np.ndarray | None = None  # (n + 1, rank)


class Saved(NamedTuple):
    """What outlives the data."""

    quality: Quality
    uncertainty: Uncertainty
    condition: float | None

    def robust_root(self) -> np.ndarray:
        raise ValueError("robust standard errors need the rows, which a saved model doesn't hold; fit again")


@dataclass(frozen=True, eq=False)
class Evidence:
    theta: np.ndarray  # (n + 1, k)
    cost: float
    l2: float
    has_intercept: bool
    caveat: str | None
    data: Rows | Stream | None  # None unless it can be read again
    compressed: Compressed | None
    whitening: Whitening | None
    estimated_condition: float | None

    @cached_property
    def condition(self) -> float | None:
        return self.estimated_condition if self.whitening is None else self.whitening.condition

    @cached_property
    def quality(self) -> Quality:
        data, compressed, n = self.data, self.compressed, len(self.theta) - 1
        if isinstance(data, Rows) and data.is_small:
            return self._exact_quality(data)
        if compressed is not None and (compressed.rounding < 1e-10 or not isinstance(data, Rows)):
            mean, factor = compressed.mean, compressed.factor
            bias = self.theta[0] + mean[:n] @ self.theta[1:] - mean[n:]
            mean_square = bias**2 + ((factor[:, :n] @ self.theta[1:] - factor[:, n:]) ** 2).sum(axis=0)
            mean, variance = mean[n:], (factor[:, n:] ** 2).sum(axis=0)
            if isinstance(data, Rows) and (mean_square < 1e10 * compressed.rounding * variance).any():
                mean_square = np.nan_to_num(self._measured_mean_square, nan=mean_square)  # the factor lacks the digits
        else:
            assert isinstance(data, Rows)
            no_features = replace(data, X=data.y)
            origin, offset, variance = (part[-self.theta.shape[1] :] for part in column_moments(no_features))
            mean, mean_square = origin + offset, self._measured_mean_square
        total = variance + (not self.has_intercept) * mean**2
        return Quality(mean_square, 1 - mean_square / np.where(total > 0, total, np.nan))

    @cached_property
    def uncertainty(self) -> Uncertainty:
        data, whitening = self.data, self.whitening
        if self.caveat:
            return Uncertainty(self.caveat)
        if isinstance(data, Rows) and (whitening is None or whitening.rounding * whitening.amplification > FINAL_LOSS):
            if data.features > MAX_FALLBACK_COLUMNS:
                return Uncertainty(f"there are more than {MAX_FALLBACK_COLUMNS:,} columns")
            if np.isnan(self._measured_mean_square).any():
                return Uncertainty(_CHANGED)
            whitening = whiten(compress_rows(data), 0.0, self.has_intercept)
        assert whitening is not None
        whitened = whitening.geometry.whitened
        root = whitened.theta(np.eye(1 + whitened.basis.shape[1]))[:, int(not self.has_intercept) :]
        if whitening.rows <= root.shape[1]:
            return Uncertainty("there are no more rows than parameters")
        if isinstance(data, Rows) and data.is_small and root.size:
            root = _polished(root, data)
        scales = np.where(whitening.undetermined, np.nan, column_norms(root.T))
        return Uncertainty(None, root.shape[1], self._weight, scales, root)

    def robust_root(self) -> np.ndarray:
        """(k, n + 1, rank): for each target, the sandwich covariance is its product with its own transpose."""
        root = self.uncertainty.root
        assert root is not None
        if self.data is None:
            raise ValueError("robust standard errors need a second pass over the rows, and these can't be read again")
        unit = np.where(self.quality.mean_square > 0, self.quality.mean_square, 1) ** 0.5  # keeps squares in range
        arguments = (self.theta, root, unit, self._weight)
        meat, mean_square = reduce(add, (fold(rows, _sandwich, *arguments) for rows in self._parts() if len(rows)))
        if not self._has_its_cost(mean_square * unit**2):
            raise ValueError(f"robust standard errors need the rows, but {_CHANGED}")
        values, vectors = np.linalg.eigh(meat)
        return root @ (vectors * values.clip(min=0)[:, None] ** 0.5) * unit[:, None, None]

    @property
    def _weight(self) -> float:
        source = self.compressed or self.data
        assert isinstance(source, Compressed | Rows)
        return source.weight

    def _parts(self) -> Iterable[Rows]:
        assert self.data is not None
        return [self.data] if isinstance(self.data, Rows) else self.data

    @cached_property
    def _measured_mean_square(self) -> np.ndarray:
        """From the rows. They are the user's own arrays, so NaN if they no longer give the fit's cost."""
        assert isinstance(self.data, Rows)
        mean_square = mean_squares(self.theta, self.data)
        return mean_square if self._has_its_cost(mean_square) else mean_square * np.nan

    def _has_its_cost(self, mean_square: np.ndarray) -> bool:
        if np.isnan(self.cost):  # another loss: nothing to check against
            return True
        cost = (mean_square.sum() + (self.l2 * self.theta[1:] * self.theta[1:]).sum()) / 2
        slack = 0.0
        if self.whitening is not None:
            geometry = self.whitening.geometry
            slack = 1e-12 * ((geometry.y_scale * (1 + geometry.slope_size(self.theta))) ** 2).sum()
        return bool(abs(cost - self.cost) <= 1e-4 * self.cost + slack + 1e-20 * (self.theta[0] ** 2).sum())

    def _exact_quality(self, rows: Rows) -> Quality:
        assert self.compressed is not None
        flat = np.zeros_like(self.theta)
        flat[0] = self.compressed.mean[rows.features :] * self.has_intercept
        with np.errstate(all="ignore"):
            left, total = exact_mean_squares(self.theta, rows), exact_mean_squares(flat, rows)
            explained = total - left.high - left.low
            return Quality(left.high, explained.high / np.where(total.high > 0, total.high, np.nan))


def _polished(root: np.ndarray, rows: Rows) -> np.ndarray:
    """The whitened rows, formed in doubled precision, show how far from exact the root is."""
    X, _, weights = rows.block(0, len(rows))
    shares = (np.ones((len(rows), 1)) if weights is None else weights.astype(np.float64)) / rows.weight
    whitened = sliced_design(X, weights).dot(Doubled.of(root)).high
    return root @ np.linalg.inv(np.linalg.cholesky(whitened.T @ (shares * whitened)).T)


def _sandwich(
    X: Array, y: Array, weights: Array | None, theta: Array, root: Array, unit: Array, total: float
) -> tuple[Array, Array]:
    X = shifted(X, None)
    residual, whitened = (X @ theta[1:] + theta[:1] - y) / unit, X @ root[1:] + root[:1]
    weighted = residual * ((1 if weights is None else shifted(weights, None)) / total)
    scores = weighted.T[:, :, None] * whitened
    return scores.mT @ scores, (weighted * residual).sum(axis=0)
