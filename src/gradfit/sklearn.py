"""gradfit as a scikit-learn estimator. Needs the `sklearn` extra."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from gradfit.core.losses import LossFunction, LossName
from gradfit.core.methods import Optimizer, Schedule
from gradfit.core.task import StopName
from gradfit.data.devices import Device
from gradfit.data.given import DataLike, ValidationLike
from gradfit.data.rows import Rows, as_rows
from gradfit.data.schema import Column, Schema
from gradfit.data.tables import label
from gradfit.fitting import fit
from gradfit.linalg.preconditioner import PreconditionName
from gradfit.methods.batches import CountName, SamplingName
from gradfit.options import MethodName
from gradfit.solve import Theta0
from gradfit.spec import Bounds, PerSlope
from gradfit.support.checks import Precision, Seed


class Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Linear regression by `gradfit.fit`, whose options these are. The full result is `model_`.

    It minimises J(θ) = Σ wᵢ·loss(θ₀ + θ·xᵢ − yᵢ) / Σ wᵢ + l1·‖θ₁…θₙ‖₁ + (l2/2)·‖θ₁…θₙ‖².
    The penalty is on the mean loss, so `l1` is `Lasso`'s `alpha`. `l2` is `Ridge`'s divided by the sum of
    `sample_weight`, or without one by the number of rows.

    >>> Regressor().fit([[1], [2], [3]], [3, 5, 7]).coef_
    array([2.])
    """

    def __init__(
        self,
        *,
        l1: PerSlope = 0.0,
        l2: PerSlope = 0.0,
        bounds: Bounds | None = None,
        standardize: bool | None = False,
        intercept: bool = True,
        loss: LossName | LossFunction = "squared",
        method: MethodName | Optimizer = "auto",
        learning_rate: Schedule | None = None,
        momentum: Schedule | None = None,
        precondition: PreconditionName | None = None,
        batch_size: int | None = None,
        count: CountName = "epochs",
        sampling: SamplingName = "shuffle",
        average: bool | int = False,
        compress: bool = True,
        stop: StopName = "error",
        tol: float | None = None,
        max_steps: int | None = None,
        theta0: Theta0 | None = None,
        seed: Seed = 0,
        history: bool | int = False,
        progress: bool | None = None,
        device: Device | None = None,
        dtype: Precision = "float64",
    ) -> None:
        self.l1 = l1
        self.l2 = l2
        self.bounds = bounds
        self.standardize = standardize
        self.intercept = intercept
        self.loss = loss
        self.method = method
        self.learning_rate = learning_rate
        self.momentum = momentum
        self.precondition = precondition
        self.batch_size = batch_size
        self.count = count
        self.sampling = sampling
        self.average = average
        self.compress = compress
        self.stop = stop
        self.tol = tol
        self.max_steps = max_steps
        self.theta0 = theta0
        self.seed = seed
        self.history = history
        self.progress = progress
        self.device = device
        self.dtype = dtype

    def fit(
        self,
        X: DataLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        validation: ValidationLike | None = None,
    ) -> Self:
        """Set `coef_`, `intercept_`, `n_iter_` and `model_`. X is an array, a sparse matrix or a frame."""
        # gradfit finds non-finite values during its own pass over X, so scikit-learn needn't make one.
        checks = {"accept_sparse": "csr", "multi_output": True, "y_numeric": True, "ensure_all_finite": False}
        matrix, targets = validate_data(self, X, y, skip_check_array=_need_no_conversion(X, y), **checks)
        # scikit-learn pairs rows by position, so no pandas index may reach `fit`.
        weights = None if sample_weight is None else np.asarray(sample_weight)
        if weights is not None and weights.ndim == 0:
            weights = np.full(len(targets), weights)
        rows = _named(as_rows(matrix, targets, weights, missing=None), getattr(self, "feature_names_in_", ()))
        try:
            self.model_ = fit(rows, validation=validation, **self.get_params(deep=False))
        except ValueError:
            assert_all_finite(matrix, input_name="X")  # `fit` would advise its option `missing`, which is not one here
            assert_all_finite(targets, input_name="y")
            raise
        theta = self.model_.theta.reshape(-1, *targets.shape[1:]) if targets.ndim > 1 else self.model_.theta
        self.intercept_, self.coef_ = theta[0], theta[1:].T
        self.n_iter_ = max(self.model_.steps, 1)
        return self

    def predict(self, X: DataLike) -> np.ndarray:
        """h(x) = θ₀ + θ·x for each row of X."""
        check_is_fitted(self)
        return validate_data(self, X, accept_sparse="csr", reset=False) @ self.coef_.T + self.intercept_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _named(rows: Rows, columns: Iterable[str]) -> Rows:
    """With a frame's column names, unless there are none or no model can have them."""
    names = [label(column) for column in columns]
    if len(set(names) - {"", "intercept"}) != rows.features:
        return rows
    return replace(rows, schema=Schema(tuple(map(Column, names)), Schema.unnamed(0, rows.y.shape[1]).targets))


def _need_no_conversion(X: Any, y: Any) -> bool:
    """For these, scikit-learn's checks would take as long as a small fit, and find nothing that `fit` doesn't."""
    return (
        all(type(values) is np.ndarray and values.dtype == np.float64 and values.size for values in (X, y))
        and X.ndim == 2
    )
