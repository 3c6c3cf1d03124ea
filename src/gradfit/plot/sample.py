"""One pass over data of any size, keeping what a figure needs."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.cost import Problem, as_columns
from gradfit.core.factor import compressed_problem
from gradfit.data.compressed import Compressed
from gradfit.data.compression import compress_chunk
from gradfit.data.rows import Rows
from gradfit.data.sources import Source, merged
from gradfit.data.tables import is_table
from gradfit.model import Model

POINTS = 10_000
_BLOCK = 2**14  # rows; a product converts its whole operand to float64


class Sample(NamedTuple):
    X: np.ndarray  # times the basis
    y: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray
    note: str  # what was left out
    whole: Problem | None  # every row, compressed


@jax.enable_x64(True)
def read(model: Model, X: Any, y: Any, weights: Any, basis: np.ndarray | None = None) -> Sample:
    """A uniform sample of the rows. With a basis for the slopes, all of them are also compressed in it."""
    names: dict[str, Any] = {}
    if model.schema and is_table(X):
        names = {"target": model.targets if y is None else None, "features": [c.name for c in model.schema.features]}
    data = Source(X, y, weights, missing="drop", **names).open()
    if isinstance(data, Compressed):
        raise ValueError("plots need the rows, which compressed data doesn't hold")
    columns = np.eye(len(model.coef), 1) if basis is None else basis
    kept: list[np.ndarray] = []
    parts: list[Compressed] = []
    rng, used, dropped = np.random.default_rng(0), 0, 0
    for rows in [data] if isinstance(data, Rows) else data:
        rows = _in_columns_of(model, rows)
        used, dropped = used + rows.used, dropped + rows.omissions.rows
        if not rows.used:
            continue
        # The rows with the smallest random keys are a uniform sample, however the data is split.
        keys, w = rng.random(len(rows)), np.ones(len(rows)) if rows.weights is None else np.ravel(rows.weights)
        at = np.argpartition(np.where(w > 0, keys, 2), min(POINTS, rows.used) - 1)[: min(POINTS, rows.used)]
        X = rows.X[at]
        with np.errstate(all="ignore"):  # theta may have blown up
            new = [keys[at], X @ columns, rows.y[at], X @ as_columns(model.coef) + model.intercept, w[at]]
        kept = [np.concatenate(part, dtype=float) for part in (zip(new, kept, strict=True) if kept else zip(new))]
        kept = [part[np.argsort(kept[0])[:POINTS]] for part in kept]
        if basis is not None:
            X = np.vstack([rows.X[start : start + _BLOCK] @ basis for start in range(0, len(rows), _BLOCK)])
            weights = None if rows.weights is None else w[:, None]
            parts = [merged([*parts, compress_chunk(Rows(X, np.asarray(rows.y), weights))])]
    if not used:
        raise ValueError("there are no rows to draw")
    notes = [f"random {POINTS:,} of {used:,} rows"] * (used > POINTS)
    notes += [f"{dropped:,} incomplete row{'s' * (dropped > 1)} left out"] * (dropped > 0)
    whole = compressed_problem(parts[0].mean, parts[0].factor, parts[0].features, 0.0, True) if parts else None
    return Sample._make([*kept[1:], "; ".join(notes), whole])


def _in_columns_of(model: Model, rows: Rows) -> Rows:
    if rows.schema and model.schema:
        if model.schema | replace(rows.schema, targets=model.schema.targets) != model.schema:
            raise ValueError("the data has text levels that the model has not seen")
        rows = rows.recoded(model.schema)
    wanted, found = (len(model.coef), len(model.targets)), (rows.features, rows.y.shape[1])
    if found != wanted:
        raise ValueError(f"the model has {wanted} features and targets, but the data has {found}")
    return rows


def position(name: str, choice: int | str, names: list[str]) -> int:
    """Of a target or a parameter, given by number or by name."""
    if choice not in names and choice not in range(len(names)):
        raise ValueError(f"{name} must be a number below {len(names)} or one of {names[:20]}, not {choice!r}")
    return names.index(choice) if isinstance(choice, str) else int(choice)
