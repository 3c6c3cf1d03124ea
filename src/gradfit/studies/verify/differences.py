"""The standard for a cost that JAX can't differentiate: central differences, extrapolated to a step of 0."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from gradfit.linalg import EPS
from gradfit.studies.verify.functions import SINGLE_EPS, FunctionError, UsersFunction, one_number

_STEPS = 4.0 ** -np.arange(2, 16)  # in units of the parameters' scales
_MARGIN = 8  # on an error that is only estimated
_BELOW_FLOAT32 = 1e-11  # a relative change that float32 doesn't see


@dataclass(frozen=True)
class DifferencedCost:
    """It serves as a `ReferenceCost` does. A Hessian is held against differences of the user's gradient."""

    cost: UsersFunction
    gradient: UsersFunction
    scales: np.ndarray
    eps: float = EPS
    gives_doubts: bool = False
    standard = "extrapolated finite differences"
    is_quadratic = False

    def with_precision_at(self, points: np.ndarray) -> "DifferencedCost":
        costs = self.costs(points)
        is_coarse = np.ptp(costs) and (costs == self.costs(points * (1 + _BELOW_FLOAT32))).all()
        return replace(self, eps=SINGLE_EPS if is_coarse else EPS)

    @property
    def doubts(self) -> "DifferencedCost":
        """Gives a bound on each derivative's error, in place of the derivative."""
        return replace(self, gives_doubts=True)

    def without_weights(self) -> None:
        return None

    def costs(self, points: ArrayLike) -> np.ndarray:
        """NaN outside the cost's domain, where plain Python raises."""

        def at(point: np.ndarray) -> float:
            try:
                return float(one_number(self.cost.call(point)))
            except FunctionError:
                return np.nan

        return np.apply_along_axis(at, -1, points)

    def at(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        slopes = np.apply_along_axis(lambda point: self._along(self.costs, point, np.diag(self.scales)), -1, points)
        return self.costs(points), slopes / self.scales

    def hessian_products(self, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        def gradients(points: np.ndarray) -> np.ndarray:
            return self.gradient.gradients(points.reshape(-1, points.shape[-1]))[0].reshape(points.shape)

        lengths = abs(directions / self.scales).max(axis=1, keepdims=True)
        pairs = zip(points, directions / lengths, strict=True)
        return np.array([self._along(gradients, point, direction[None])[0] for point, direction in pairs]) * lengths

    def _along(self, function: Callable[..., np.ndarray], point: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Richardson's extrapolation, at the step whose result is nearest to both its neighbours' (Ridders, 1982)."""
        moves = _STEPS[:, None, None] * directions
        ahead, behind = function(point + moves), function(point - moves)
        steps = _STEPS.reshape(-1, *[1] * (ahead.ndim - 1))
        slopes, rounding = (ahead - behind) / (2 * steps), self.eps * abs(ahead) / steps
        for order in (2, 4):
            slopes = slopes[1:] + np.diff(slopes, axis=0) / (4**order - 1)
        gaps = abs(np.diff(slopes, axis=0))
        errors = np.nan_to_num(np.maximum(gaps[1:], gaps[:-1]) + rounding[3:-1], nan=np.inf, posinf=np.inf)
        found = _MARGIN * errors if self.gives_doubts else slopes[1:-1]
        return np.take_along_axis(found, errors.argmin(axis=0)[None], axis=0)[0]
