"""Rows that are read after the fit: how well θ does on them, and whether they are still the rows that were fitted."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from gradfit.core.cost import Problem, compressed_problem, costs
from gradfit.core.losses import Loss
from gradfit.core.penalty import Penalty
from gradfit.data.blocks import fold, one_blas_thread, shifted, weight_shares
from gradfit.data.compressed import Compressed, compress_chunk
from gradfit.data.given import Data, merged
from gradfit.data.residuals import mean_squares, residuals
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import Schema
from gradfit.data.streams import Stream
from gradfit.linalg import Array, column_norms, namespace
from gradfit.linalg.factor import CORRECTABLE_ERROR
from gradfit.linalg.preconditioner import column_scale
from gradfit.support.programs import compiled

Part = TypeVar("Part", bound=Rows | Compressed)
_TILED_VALUES = 2**24  # of y, repeated for each θ that shares a pass
_LEAST_TOLERANCE = 1e-10  # float64 sums of standardized columns differ by less, in whatever order they are added
_ROUNDING_MARGIN = 4  # a factor's rounding is only an estimate


def in_columns(data: Part, schema: Schema | None, features: int, targets: int) -> Part:
    """Plain arrays are matched by position."""
    if schema is not None and data.schema is not None:
        for known, column in zip(schema.features, (schema | data.schema).features, strict=True):
            if unseen := set(column.levels) - set(known.levels):
                raise ValueError(f"column {column.name!r} has the level {min(unseen)!r}, which the fit lacks")
        data = data.recoded(schema)  # type: ignore[assignment]
    if (data.features, data.width - data.features) != (features, targets):
        found = f"{data.features} and {data.width - data.features}"
        raise ValueError(f"X and y have {found} columns, not {features} and {targets}")
    return data


def _side_by_side(theta: np.ndarray) -> np.ndarray:
    """A stack of θ shaped (…, n + 1, k) as one θ, in which each stands as targets of its own."""
    return np.moveaxis(theta, -2, 0).reshape(theta.shape[-2], -1)


def stacked_costs(theta: np.ndarray, problem: Problem) -> np.ndarray:
    """For each θ in a stack shaped (…, n + 1, k), and each target."""
    columns = _side_by_side(theta)
    each = costs(columns, problem._replace(y=np.tile(problem.y, columns.shape[1] // theta.shape[-1])))
    return np.reshape(each, (*theta.shape[:-2], theta.shape[-1]))


def mean_squared_errors(theta: np.ndarray, data: Data) -> np.ndarray:
    """Shaped as `stacked_costs`."""
    if isinstance(data, Stream):
        parts = [(mean_squared_errors(theta, rows), rows.weight) for rows in data if rows.used]
        return np.average([errors for errors, _ in parts], axis=0, weights=[weight for _, weight in parts])
    theta, targets = theta.astype(np.float64), theta.shape[-1]
    columns = _side_by_side(theta)
    if isinstance(data, Rows) and columns.shape[1] > max(data.features / 2, targets) and not is_sparse(data.X):
        data = compress_chunk(data, CORRECTABLE_ERROR)  # which costs less than so many products
    if isinstance(data, Compressed):
        return 2 * stacked_costs(theta, compressed_problem(data.as_factor(), Penalty(), intercept=1.0))
    size = max(_TILED_VALUES // data.y.size, 1) * targets
    groups = np.split(columns, range(size, columns.shape[1], size), axis=1)
    tile = namespace(data.y).tile
    errors = np.concatenate(
        [mean_squares(some, replace(data, y=tile(data.y, some.shape[1] // targets))) for some in groups]
    )
    if not np.isfinite(errors).all():
        data.require_finite()
    return errors.reshape(*theta.shape[:-2], targets)


def mean_losses(thetas: np.ndarray, data: Rows | Compressed, loss: Loss) -> np.ndarray:
    """For each θ, over the targets: the mean squared error, or another loss's own mean, which outliers sway less."""
    if loss.is_quadratic:
        return mean_squared_errors(thetas, data).mean(axis=1)
    assert isinstance(data, Rows)
    rows = data.gathered()
    each = [compiled(Loss.mean)(loss, residuals(theta, rows.X, rows.y), rows.weights, rows.weight) for theta in thetas]
    return np.mean(each, axis=1)


def r_squared(theta: np.ndarray, schema: Schema | None, data: Data) -> np.ndarray:
    """About these rows' own mean, for each target."""
    errors, targets = np.zeros(theta.shape[1]), list[Compressed]()
    for given in data if isinstance(data, Stream) else [data]:
        part = in_columns(given, schema, len(theta) - 1, theta.shape[1])
        if not part.weight:
            continue
        found = mean_squared_errors(theta, part)
        if isinstance(part, Rows):
            part = compress_chunk(replace(part, X=part.y[:, :1] * 0, schema=None, given_precision=0.0))
        errors, targets = errors + part.weight * found, [merged([*targets, part])]
    if not targets:
        raise ValueError("there are no rows of positive weight to score")
    variance = (targets[0].factor[:, targets[0].features :] ** 2).sum(axis=0)
    return 1 - errors / targets[0].weight / np.where(variance > 0, variance, np.nan)


class Standardization(NamedTuple):
    """How the columns of [X y] are standardized and mixed."""

    origin: np.ndarray | None  # None leaves a sparse matrix sparse
    offset: np.ndarray  # the means, less the origin
    scale: Array
    mix: np.ndarray  # of the columns of X, with random signs
    weight: float


class Fingerprint(NamedTuple):
    """Tells whether rows that are read again are still the rows that were fitted.

    It holds the total weight, each column's mean and its covariance with a random mix of X, and each target's
    variance. A factor already holds all of these, so a fit that has one pays nothing for them.
    """

    basis: Standardization
    sums: np.ndarray
    tolerance: float

    @classmethod
    def of_compressed(cls, compressed: Compressed) -> "Fingerprint":
        n = compressed.features
        scale = column_scale(column_norms(compressed.factor), compressed.mean)
        basis = Standardization(
            origin=compressed.origin,
            offset=compressed.offset,
            scale=scale,
            mix=_random_signs(n),
            weight=compressed.weight,
        )
        standard = compressed.factor / scale
        covariances = standard.T @ (standard[:, :n] @ basis.mix)
        sums = np.concatenate([[1], np.zeros_like(scale), covariances, (standard[:, n:] ** 2).sum(axis=0)])
        return cls(basis, sums, max(_ROUNDING_MARGIN * compressed.rounding, _LEAST_TOLERANCE))

    @classmethod
    def of_rows(cls, rows: Rows, mean: np.ndarray, spread: np.ndarray) -> "Fingerprint":
        origin, offset = (None, mean) if is_sparse(rows.X) else (mean, np.zeros_like(mean))
        scale, mix = column_scale(spread, mean), _random_signs(rows.features)
        basis = Standardization(origin=origin, offset=offset, scale=scale, mix=mix, weight=rows.weight)
        return cls(basis, _measured(rows, basis), _LEAST_TOLERANCE)

    def measure(self, rows: Rows) -> np.ndarray:
        """The share of these rows in the sums. The shares of a stream's chunks add up."""
        return _measured(rows, self.basis)

    def matches(self, sums: np.ndarray) -> bool:
        return bool((abs(sums - self.sums) <= self.tolerance * (1 + abs(self.sums))).all())


def _random_signs(count: int) -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], count) / count**0.5


def _measured(rows: Rows, basis: Standardization) -> np.ndarray:
    if basis.origin is None:
        with np.errstate(all="ignore"), one_blas_thread():
            return np.asarray(_fingerprint_sums(rows.X, rows.y, rows.weights, basis)[0])
    return fold(rows, _fingerprint_sums, basis)[0]


def _fingerprint_sums(X: Array, y: Array, weights: Array | None, basis: Standardization) -> tuple[Array]:
    xp, n = namespace(y), X.shape[1]
    if basis.origin is not None:
        X, y = shifted(X, basis.origin[:n]), shifted(y, basis.origin[n:])
    shares = weight_shares(y, weights, basis.weight)
    slopes = basis.mix / basis.scale[:n]
    # A row of no weight may hold anything, even numbers whose products overflow.
    mixed = xp.where(shares > 0, (X @ slopes - basis.offset[:n] @ slopes)[:, None], 0)
    targets = xp.where(shares > 0, (y - basis.offset[n:]) / basis.scale[n:], 0)
    against = xp.concatenate([shares.T, (shares * mixed).T]).T  # NumPy sums long columns faster in this order
    features = (X.T @ against - basis.offset[:n, None] * against.sum(axis=0)) / basis.scale[:n, None]
    means, covariances = xp.concatenate([features, targets.T @ against]).T
    return (xp.concatenate([shares.sum(axis=0), means, covariances, (shares * targets * targets).sum(axis=0)]),)
