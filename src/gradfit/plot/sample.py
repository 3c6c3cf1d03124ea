"""One pass over data of any size, keeping what a figure needs."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.arrays import as_columns
from gradfit.core.jax_settings import own_settings
from gradfit.data.compressed import Compressed
from gradfit.data.compression import compress_chunk
from gradfit.data.rows import Rows
from gradfit.data.sources import Source
from gradfit.data.tables import Reading, is_series, is_table
from gradfit.model import Model
from gradfit.text import counted

POINTS = 10_000  # more would only darken a scatter plot
_BLOCK = 2**14  # rows; a product converts its whole operand to float64


class Points(NamedTuple):
    """Those with the smallest random keys are a uniform sample, however the data is split."""

    keys: np.ndarray
    X: np.ndarray  # times the basis
    y: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray


class PlotData(NamedTuple):
    points: Points
    note: str  # what was left out
    whole: Compressed | None  # every row, times the basis


@own_settings()
def read(model: Model, X: Any, y: Any, weights: Any, basis: np.ndarray | None = None) -> PlotData:
    """A uniform sample of the rows. With a basis for the slopes, all of them are also compressed in it."""
    if model.schema and is_series(X) and len(model.schema.features) == 1:
        X = X.to_frame(model.schema.features[0].name)  # as in `predict`, its own name doesn't matter
    source = Source(X, y, weights, missing="drop", like=model.schema)
    if is_table(X):  # as the fit read it
        source = replace(source, reading=Reading.of(model.checkpoint.arguments if model.checkpoint else {}))
    data = source.open()
    if isinstance(data, Compressed):
        raise ValueError("plots need the rows, which compressed data doesn't hold")
    columns = np.eye(len(model.coef), 1) if basis is None else basis
    points, whole = None, None
    rng, used, dropped = np.random.default_rng(0), 0, 0
    for rows in [data] if isinstance(data, Rows) else data:
        rows = _in_columns_of(model, rows)
        used, dropped = used + rows.used, dropped + rows.omissions.rows
        if not rows.used:
            continue
        points = _joined(points, _drawn(model, rows, columns, rng.random(len(rows))))
        if basis is not None:
            part = _compressed(rows, basis)
            whole = part if whole is None else whole + part
    if points is None:
        raise ValueError("there are no rows to draw")
    notes = []
    if used > POINTS:
        notes.append(f"random {POINTS:,} of {used:,} rows")
    if dropped:
        notes.append(f"{counted(dropped, 'incomplete row')} left out")
    return PlotData(points, "; ".join(notes), whole)


def position(name: str, choice: int | str, names: list[str]) -> int:
    """Of a target or a parameter, given by number or by name."""
    if choice not in names and choice not in range(len(names)):
        raise ValueError(f"{name} must be a number below {len(names)} or one of {names[:20]}, not {choice!r}")
    return names.index(choice) if isinstance(choice, str) else int(choice)


def _drawn(model: Model, rows: Rows, basis: np.ndarray, keys: np.ndarray) -> Points:
    weights = np.ones(len(rows)) if rows.weights is None else np.ravel(rows.weights)
    count = min(POINTS, rows.used)
    chosen = np.argpartition(np.where(weights > 0, keys, np.inf), count - 1)[:count]
    X = rows.X[chosen]
    with np.errstate(all="ignore"):  # theta may have blown up
        predicted = X @ as_columns(model.coef) + model.intercept
        y = np.asarray(rows.y[chosen])
        return Points(keys=keys[chosen], X=X @ basis, y=y, predicted=predicted, weights=weights[chosen])


def _joined(kept: Points | None, new: Points) -> Points:
    parts = [new] if kept is None else [new, kept]
    joined = Points._make(np.concatenate(arrays, dtype=float) for arrays in zip(*parts, strict=True))
    order = np.argsort(joined.keys)[:POINTS]
    return Points._make(values[order] for values in joined)


def _compressed(rows: Rows, basis: np.ndarray) -> Compressed:
    X = np.vstack([rows.X[start : start + _BLOCK] @ basis for start in range(0, len(rows), _BLOCK)])
    return compress_chunk(Rows(X, np.asarray(rows.y), None if rows.weights is None else np.asarray(rows.weights)))


def _in_columns_of(model: Model, rows: Rows) -> Rows:
    if rows.schema and model.schema:
        if model.schema | replace(rows.schema, targets=model.schema.targets) != model.schema:
            raise ValueError("the data has text levels that the model has not seen")
        rows = rows.recoded(model.schema)
    wanted, found = (len(model.coef), len(model.targets)), (rows.features, rows.y.shape[1])
    if found != wanted:
        raise ValueError(f"the model has {wanted} features and targets, but the data has {found}")
    return rows
