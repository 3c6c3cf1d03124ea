"""gradfit as a scikit-learn estimator. Needs the `sklearn` extra."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from gradfit.fitting import fit


class Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Linear regression by `gradfit.fit`, whose options these are. The full result is `model_`.

    The penalty is on the mean loss, so `l2` is `Ridge`'s `alpha` divided by the number of rows.
    """

    def __init__(
        self,
        *,
        l2: float = 0.0,
        intercept: bool = True,
        loss: Any = "squared",
        method: Any = "auto",
        learning_rate: Any = None,
        precondition: str | None = None,
        batch_size: int | None = None,
        tol: float | None = None,
        max_steps: int | None = None,
        seed: int = 0,
    ) -> None:
        self.l2 = l2
        self.intercept = intercept
        self.loss = loss
        self.method = method
        self.learning_rate = learning_rate
        self.precondition = precondition
        self.batch_size = batch_size
        self.tol = tol
        self.max_steps = max_steps
        self.seed = seed

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        # gradfit finds non-finite values during its own pass over X, so scikit-learn needn't make one.
        checks = {"accept_sparse": "csr", "multi_output": True, "y_numeric": True, "ensure_all_finite": False}
        X, y = validate_data(self, X, y, skip_check_array=_need_no_conversion(X, y), **checks)
        self.model_ = fit(X, y, weights=sample_weight, **self.get_params(deep=False))
        theta = self.model_.theta.reshape(-1, *y.shape[1:]) if y.ndim > 1 else self.model_.theta
        self.intercept_, self.coef_ = theta[0], theta[1:].T
        self.n_iter_ = max(self.model_.steps, 1)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, accept_sparse="csr", reset=False) @ self.coef_.T + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _need_no_conversion(X: Any, y: Any) -> bool:
    """For these, scikit-learn's checks would take as long as a small fit, and find nothing that `fit` doesn't."""
    return (
        all(type(values) is np.ndarray and values.dtype == np.float64 and values.size for values in (X, y))
        and X.ndim == 2
    )
