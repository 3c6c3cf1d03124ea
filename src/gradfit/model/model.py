"""What `fit` returns."""

import operator
import os
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, Unpack, get_args, overload

import jax
import numpy as np
from numpy.typing import ArrayLike

from gradfit.data.devices import placed_like
from gradfit.data.given import DataLike, Given
from gradfit.data.other_rows import r_squared
from gradfit.data.rows import as_numbers
from gradfit.data.tables import (
    DecimalMark,
    Lines,
    Reading,
    Unseen,
    for_prediction,
    is_series,
    is_table,
    read_features,
    without_advice_for_a_fit,
)
from gradfit.linalg import as_columns
from gradfit.linalg.matrices import Narrower
from gradfit.model import storage
from gradfit.model.evidence import Saved
from gradfit.model.fitted import Fitted
from gradfit.model.summary import RobustKind, Summary, prediction_margin, standard_errors, summarize
from gradfit.support.checks import check_choice, check_names, check_number, without_a_copy
from gradfit.support.jax_settings import own_settings
from gradfit.support.programs import compiled


class FileOptions(TypedDict, total=False):
    encoding: str | None
    sheet: str | int | None
    lines: Lines | None
    decimal: DecimalMark | None


class PredictOptions(FileOptions, total=False):
    unseen: Unseen


class Prediction(NamedTuple):
    """Predicted values, and the bounds of their prediction intervals."""

    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True, eq=False)
class Model(Fitted):
    """A fitted linear model. With several targets, `theta` and what follows from it have a column for each.

    Its fields, and the attributes that need no inference, are in `Fitted`.
    """

    @property
    def stderr(self) -> np.ndarray:
        """Classical standard errors, shaped as `theta`. NaN where they don't apply; `summary` says why."""
        return self._as_theta(standard_errors(self))

    def summary(self, robust: bool | RobustKind = False, level: float = 0.95) -> Summary:
        """The regression table: standard errors, t = θⱼ / stderrⱼ, p-values, confidence intervals, R² and F.

        Args:
            robust: which heteroskedasticity-robust standard errors and F to give, if any. True is "HC1".
            level: of the confidence intervals.
        """
        _check_level("level", level)
        return summarize(self, robust, level)

    @overload
    def predict(self, X: DataLike, interval: None = None, **options: Unpack[PredictOptions]) -> np.ndarray: ...
    @overload
    def predict(self, X: DataLike, interval: float, **options: Unpack[PredictOptions]) -> Prediction: ...
    def predict(
        self, X: DataLike, interval: float | None = None, **options: Unpack[PredictOptions]
    ) -> np.ndarray | Prediction:
        """h(x) = θ₀ + θ·x for each row of X, or NaN where a value is missing.

        Args:
            X: an array, a sparse matrix, a table or a series.
            interval: a level such as 0.95, to get `(value, lower, upper)` for a new observation of weight 1.
            options: `unseen="nan"` predicts NaN for a level that the model lacks, in place of an error. `encoding`,
                `sheet`, `lines` and `decimal` are as for `fit`.
        """
        if interval is None:
            parts = list(self.predict_in_batches(X, **options))
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        return Prediction(*map(np.concatenate, zip(*self.predict_in_batches(X, interval, **options), strict=True)))

    @overload
    def predict_in_batches(
        self, X: DataLike, interval: None = None, **options: Unpack[PredictOptions]
    ) -> Iterator[np.ndarray]: ...
    @overload
    def predict_in_batches(
        self, X: DataLike, interval: float, **options: Unpack[PredictOptions]
    ) -> Iterator[Prediction]: ...
    def predict_in_batches(
        self, X: DataLike, interval: float | None = None, **options: Unpack[PredictOptions]
    ) -> Iterator[np.ndarray | Prediction]:
        """As `predict`, but a batch of rows at a time, for a file larger than memory."""
        check_names(options, PredictOptions.__annotations__)
        check_choice("unseen", unseen := options.get("unseen", "raise"), get_args(Unseen))
        if isinstance(X, list | tuple) and X and all(hasattr(part, "columns") for part in X):  # data frames
            for part in X:
                yield from self.predict_in_batches(part, interval, **options)
            return
        if self.schema is not None and is_series(X):
            X = for_prediction(X, self.schema)
        is_named = is_table(X) and (self.schema is not None or not hasattr(X, "columns"))
        batches = iter(
            read_features(X, self._columns, Reading.of(options), unseen) if is_named else [self._as_features(X)]
        )
        batch: np.ndarray | None = next(batches, np.empty((0, len(self.coef))))
        while batch is not None:
            value = _product(batch, self.coef.astype(np.float64))
            value += self.intercept
            if interval is None:
                yield value
            else:
                _check_level("interval", interval)
                margin = self._as_theta(prediction_margin(self, batch, interval))
                yield Prediction(value, value - margin, value + margin)
            batch = next(batches, None)

    def score(
        self, X: DataLike, y: ArrayLike | None = None, weights: ArrayLike | None = None, **options: Unpack[FileOptions]
    ) -> Any:
        """R² on other rows, about their own mean, shaped as `intercept`.

        Args:
            All are as for `fit`. A table needs the model's columns, and its incomplete rows are left out.
        """
        check_names(options, FileOptions.__annotations__)
        source = Given(X, y, weights, reading=Reading.of(options), like=self.schema)
        with own_settings(), without_advice_for_a_fit():
            return self._as_theta(r_squared(as_columns(self.theta), self.schema, source.open())[None])[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file, atomically. It holds no rows."""
        storage.write(path, self.__getstate__())

    def __copy__(self) -> "Model":
        return Model(**vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        """Shares the evidence and the checkpoint, which never change and may refer to rows too large to copy."""
        own = {name: value for name, value in vars(self).items() if name not in ("evidence", "checkpoint")}
        return Model(**vars(self) | deepcopy(own, memo))

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model, like a saved one, leaves the training rows behind."""
        evidence = self.evidence
        saved = Saved(evidence.quality, evidence.uncertainty, evidence.condition, evidence.curvature)
        return {**vars(self), "error": self.error, "evidence": saved, "checkpoint": None}

    def _as_features(self, X: Any) -> Any:
        if type(X) is np.ndarray:  # entering the settings would take longer than a small prediction
            return self._as_matrix(X)
        with own_settings():
            return self._as_matrix(without_a_copy(X))

    def _as_matrix(self, X: Any) -> Any:
        n = len(self.coef)
        is_one_row = np.ndim(X) == 0 or (np.ndim(X) == 1 and n > 1)
        X = as_numbers("X", np.reshape(X, (1, -1)) if is_one_row else X)
        if X.ndim != 2 or X.shape[1] != n:
            raise ValueError(f"the model has {n} features, but X has shape {X.shape}")
        return X


def _product(X: Any, slopes: np.ndarray) -> np.ndarray:
    """An array on a device is multiplied there."""
    if not isinstance(X, jax.Array):
        return X @ slopes
    with own_settings():
        product = compiled(operator.matmul)(Narrower.of(placed_like(X, X)), as_columns(slopes))
        return np.array(product).reshape(len(X), *slopes.shape[1:])


def load(path: str | os.PathLike[str]) -> Model:
    """Read the model that `Model.save` wrote to `path`.

    >>> import gradfit
    >>> gradfit.fit([1, 2, 3], [3, 5, 7]).save("line.json")
    >>> load("line.json").predict([4])
    array([9.])
    """
    return Model(**storage.read(path))


def _check_level(name: str, level: float) -> None:
    check_number(name, level, lambda value: 0 < value < 1, "a probability such as 0.95")
