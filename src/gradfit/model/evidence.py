"""The statistics of a fit, worked out from its data only when they are asked for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradfit.core.curvature import of_factor
from gradfit.data.blocks import add, fold, shifted
from gradfit.data.compressed import Compressed, compress_rows
from gradfit.data.moments import column_moments
from gradfit.data.other_rows import Fingerprint
from gradfit.data.residuals import exact_mean_squares, mean_squares, sliced_design
from gradfit.data.rows import Rows
from gradfit.data.streams import Stream
from gradfit.errors import MAX_FALLBACK_COLUMNS
from gradfit.linalg import Array, column_norms, namespace, reciprocal
from gradfit.linalg.doubled import Doubled
from gradfit.linalg.factor import FINAL_ERROR
from gradfit.linalg.preconditioner import Precondition, Preconditioner, precondition
from gradfit.solve.matrix_free import lanczos_curvature
from gradfit.support.jax_settings import own_settings

_CHANGED = "the data has changed since the fit"
_GROUP_VALUES = 2**20  # of the robust covariances worked out in one pass; more targets take more passes
_MOST_BLOCK_ROWS = 4096  # eight rows for each column outweigh adding a block's products, but more than this gain little
_TEN_DIGITS = 1e10  # a value less than this many times its rounding is worked out again from the rows
_SIX_DIGITS = 1e6  # as many as a summary prints; with fewer, and no rows to read, the value is unknown
_FULL_LEVERAGE = 1 - 1e-9  # 1, to within the rounding of the whitened rows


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
    curvature: tuple[float, float] | None = None

    @classmethod
    def of_changed_data(cls, targets: int) -> "Saved":
        unknown = np.full(targets, np.nan)
        return cls(Quality(unknown, unknown), Uncertainty(_CHANGED), condition=None)

    def robust_roots(self, leverage_power: int) -> Iterator[np.ndarray]:
        raise ValueError("robust standard errors need the rows, which a saved model doesn't hold; fit again")


@dataclass(frozen=True, eq=False)
class Evidence:
    theta: np.ndarray  # (n + 1, k)
    has_intercept: bool
    caveat: str | None
    data: Rows | Stream | None  # None unless it can be read again
    compressed: Compressed | None
    preconditioner: Preconditioner
    fingerprint: Fingerprint | None  # None where `compressed` gives it
    precondition: Precondition | None  # None if the method took no steps, or the loss's curvature isn't constant

    @cached_property
    def curvature(self) -> tuple[float, float] | None:
        preconditioner = self.preconditioner
        if self.precondition and preconditioner.root is not None:
            least, greatest = of_factor(preconditioner, self.precondition, float(self.has_intercept))
            return float(least), float(greatest)
        return lanczos_curvature(preconditioner) if self.precondition == "scale" else None

    @cached_property
    def condition(self) -> float | None:
        """Of the centred and scaled columns, flat directions apart."""
        root = self.preconditioner.root
        if root is None:
            return float(self.preconditioner.amplification**0.5)
        singular = np.linalg.svd(root[root.any(axis=1)] * reciprocal(self.preconditioner.spread), compute_uv=False)
        return float(singular[0] / singular[-1]) if len(singular) else 1.0

    @cached_property
    @own_settings()
    def quality(self) -> Quality:
        data, compressed = self.data, self.compressed
        if isinstance(data, Rows) and data.is_small:
            return self._exact_quality(data)
        if compressed is not None and (compressed.rounding * _TEN_DIGITS < 1 or not isinstance(data, Rows)):
            mean, variance, mean_square = self._moments_from_factor(compressed)
        else:
            assert isinstance(data, Rows)
            if not self._is_unchanged(data):
                unknown = np.full(self.theta.shape[1], np.nan)
                return Quality(unknown, unknown)
            no_features = replace(data, X=data.y)
            origin, offset, variance = (part[-self.theta.shape[1] :] for part in column_moments(no_features))
            mean, mean_square = origin + offset, mean_squares(self.theta, data)
        total = variance if self.has_intercept else variance + mean**2
        return Quality(mean_square, 1 - mean_square / np.where(total > 0, total, np.nan))

    def _moments_from_factor(self, compressed: Compressed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each target's mean, variance and mean squared residual."""
        mean, factor, n = compressed.mean, compressed.factor, compressed.features
        bias = self.theta[0] + mean[:n] @ self.theta[1:] - mean[n:]
        mean_square = bias**2 + ((factor[:, :n] @ self.theta[1:] - factor[:, n:]) ** 2).sum(axis=0)
        variance = (factor[:, n:] ** 2).sum(axis=0)
        rounding = compressed.rounding * variance
        if isinstance(self.data, Rows) and (mean_square < _TEN_DIGITS * rounding).any():
            if self._is_unchanged(self.data):
                mean_square = mean_squares(self.theta, self.data)
            else:
                mean_square = np.where(mean_square < _SIX_DIGITS * rounding, np.nan, mean_square)
        return mean[n:], variance, mean_square

    @cached_property
    @own_settings()
    def uncertainty(self) -> Uncertainty:
        data, preconditioner = self.data, self.preconditioner
        if self.caveat:
            return Uncertainty(self.caveat)
        is_rough = preconditioner.root is None or preconditioner.rounding * preconditioner.amplification > FINAL_ERROR
        if isinstance(data, Rows) and is_rough:
            if data.features > MAX_FALLBACK_COLUMNS:
                return Uncertainty(f"there are more than {MAX_FALLBACK_COLUMNS:,} columns")
            if not self._is_unchanged(data):
                return Uncertainty(_CHANGED)
            with np.errstate(all="ignore"):
                preconditioner = precondition(compress_rows(data).as_factor(), 0.0, self.has_intercept)
        if isinstance(data, Rows) and not data.is_small and np.isnan(self.quality.mean_square).any():
            return Uncertainty(_CHANGED)
        is_fitted = np.append(self.has_intercept, preconditioner.whitener.any(axis=0))
        root = np.asarray(preconditioner.whitened.theta(np.eye(len(is_fitted))[:, is_fitted]))
        if preconditioner.rows <= root.shape[1]:
            return Uncertainty("there are no more rows than parameters")
        if isinstance(data, Rows) and data.is_small and root.size:
            root = _refined_root(root, data)
        scales = np.where(preconditioner.undetermined, np.nan, column_norms(root.T))
        return Uncertainty(caveat=None, rank=root.shape[1], weight=self._weight, scales=scales, root=root)

    def robust_roots(self, leverage_power: int) -> Iterator[np.ndarray]:
        """For each target, a matrix whose product with its own transpose is the sandwich covariance.

        Each squared residual is divided by (1 − its row's leverage) to this power.
        """
        root = self.uncertainty.root
        assert root is not None
        size = max(_GROUP_VALUES // len(root) ** 2, 1)
        for first in range(0, self.theta.shape[1], size):
            yield from self._robust_roots(root, slice(first, first + size), leverage_power)

    @own_settings()
    def _robust_roots(self, root: np.ndarray, targets: slice, leverage_power: int) -> np.ndarray:
        if self.data is None:
            raise ValueError("robust standard errors need a second pass over the rows, and these can't be read again")
        mean_square = self.quality.mean_square[targets]
        unit = np.where(mean_square > 0, mean_square, 1) ** 0.5  # keeps squares in range
        arguments = (self.theta[:, targets], root, unit, self._weight, leverage_power)
        totals: tuple[np.ndarray, ...] = (np.zeros(()),) * 3
        for rows in [self.data] if isinstance(self.data, Rows) else self.data:
            if rows.width != sum(self.theta.shape) - 1:
                raise ValueError(f"robust standard errors need the rows, but {_CHANGED}")
            if len(rows):
                some = replace(rows, y=rows.y[:, targets])
                sums = fold(some, _sandwich, *arguments, least_rows=min(8 * len(root), _MOST_BLOCK_ROWS))
                totals = add(totals, (*sums, self._fingerprint.measure(rows)))
        meat, full_leverage_rows, fingerprint = totals
        if not self._fingerprint.matches(fingerprint):
            raise ValueError(f"robust standard errors need the rows, but {_CHANGED}")
        if leverage_power and full_leverage_rows:
            raise ValueError(
                "HC2 and HC3 are undefined here: a row alone determines a coefficient, as does the only row "
                "of a level, so its leverage is 1; use 'HC1', or leave such rows out"
            )
        values, vectors = np.linalg.eigh(meat)
        return root @ (vectors * values.clip(min=0)[:, None] ** 0.5) * unit[:, None, None]

    @property
    def _weight(self) -> float:
        source = self.compressed or self.data
        assert isinstance(source, Compressed | Rows)
        return source.weight

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        if self.fingerprint is not None:
            return self.fingerprint
        assert self.compressed is not None
        return Fingerprint.of_compressed(self.compressed)

    def _is_unchanged(self, rows: Rows) -> bool:
        """Large arrays are still the user's own, so this is asked each time that they are read."""
        return rows.is_small or self._fingerprint.matches(self._fingerprint.measure(rows))

    def _exact_quality(self, rows: Rows) -> Quality:
        assert self.compressed is not None
        null_model = np.zeros_like(self.theta)
        if self.has_intercept:
            null_model[0] = self.compressed.mean[rows.features :]
        with np.errstate(all="ignore"):
            residual, total = exact_mean_squares(self.theta, rows), exact_mean_squares(null_model, rows)
            explained = total - residual.high - residual.low
            r_squared = explained.high / np.where(total.high > 0, total.high, np.nan)
            return Quality(np.asarray(residual.high), np.asarray(r_squared))


def _refined_root(root: np.ndarray, rows: Rows) -> np.ndarray:
    """The whitened rows, formed in doubled precision, show how far from exact the root is."""
    X, _, weights = rows.block(0, len(rows))
    shares = (np.ones((len(rows), 1)) if weights is None else weights.astype(np.float64)) / rows.weight
    whitened = sliced_design(X, weights).dot(Doubled.of(root)).high
    return root @ np.linalg.inv(np.linalg.cholesky(whitened.T @ (shares * whitened)).T)


def _sandwich(
    X: Array, y: Array, weights: Array | None, theta: Array, root: Array, unit: Array, total: float, power: int
) -> tuple[Array, Array]:
    """The sum of the scores' products, and the number of rows whose leverage is 1."""
    xp, X = namespace(y), shifted(X, None)
    shares = (1 if weights is None else shifted(weights, None)) / total
    residual = xp.where(shares > 0, (X @ theta[1:] + theta[:1] - y) / unit, 0)
    whitened = xp.where(shares > 0, X @ root[1:] + root[:1], 0)
    leverage = (shares * whitened * whitened).sum(axis=1, keepdims=True)
    weighted = residual * shares / xp.maximum(1 - leverage, 1 - _FULL_LEVERAGE) ** (power / 2)
    scores = weighted.T[:, :, None] * whitened
    return scores.mT @ scores, (leverage > _FULL_LEVERAGE).sum()
