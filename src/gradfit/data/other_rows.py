"""Rows other than those that were fitted, in the fit's columns."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from gradfit.core.arrays import namespace
from gradfit.core.by_hand import residuals
from gradfit.core.cost import Problem, costs
from gradfit.core.factor import CORRECTABLE_ERROR
from gradfit.core.losses import Loss
from gradfit.core.penalty import Penalty
from gradfit.data.compressed import Compressed
from gradfit.data.compression import compress_chunk
from gradfit.data.residuals import mean_squares
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import Schema
from gradfit.data.sources import Data, merged
from gradfit.data.streams import Stream
from gradfit.programs import compiled

Part = TypeVar("Part", bound=Rows | Compressed)

_TILED_VALUES = 2**24  # of y, repeated for each θ that shares a pass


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


def stacked_costs(theta: np.ndarray, problem: Problem) -> np.ndarray:
    """For each θ in a stack shaped (…, n + 1, k), and each target. Each θ stands as a target of its own."""
    columns = np.moveaxis(theta, -2, 0).reshape(theta.shape[-2], -1)
    each = costs(columns, problem._replace(y=np.tile(problem.y, columns.shape[1] // theta.shape[-1])))
    return np.reshape(each, (*theta.shape[:-2], theta.shape[-1]))


def mean_squared_errors(theta: np.ndarray, data: Data) -> np.ndarray:
    """Shaped as `stacked_costs`."""
    if isinstance(data, Stream):
        parts = [(mean_squared_errors(theta, rows), rows.weight) for rows in data if rows.used]
        return np.average([errors for errors, _ in parts], axis=0, weights=[weight for _, weight in parts])
    theta, targets = theta.astype(np.float64), theta.shape[-1]
    columns = np.moveaxis(theta, -2, 0).reshape(theta.shape[-2], -1)
    if isinstance(data, Rows) and columns.shape[1] > max(data.features / 2, targets) and not is_sparse(data.X):
        data = compress_chunk(data, CORRECTABLE_ERROR)  # which costs less than so many products
    if isinstance(data, Compressed):
        return 2 * stacked_costs(theta, data.as_factor().problem(Penalty(), intercept=1.0))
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
