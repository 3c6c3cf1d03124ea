"""The fits along a path: on compressed rows all at once where that can be done, and otherwise one by one."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.arrays import as_columns
from gradfit.core.cost import predictions
from gradfit.core.penalty import Penalty
from gradfit.core.preconditioner import column_scale
from gradfit.core.typical import typical_deviation
from gradfit.data.compressed import Compressed
from gradfit.data.moments import column_spreads
from gradfit.data.rows import Rows
from gradfit.fitting import fit, fitted
from gradfit.job import opened
from gradfit.model import Model
from gradfit.options import Options
from gradfit.solve.paths import curvature_range, lasso_path, ridge_path
from gradfit.studies.path.results import PenaltyName
from gradfit.working_set import Gradients

_PROBLEM = ("intercept", "l2", "bounds", "standardize", "loss")
_VALUES = 100
_L1_RANGE, _WIDE_L1_RANGE = 1e-3, 1e-2  # with no more rows than columns, a lower penalty only interpolates
_RIDGE_MARGIN = 1e3  # past the curvature at either end, where the penalty does everything or nothing
_BEYOND_ANY = 1e30  # l1
_NULL_FIT_ERROR = 1e-9  # the highest l1 is this much higher, so that an inexact pull frees no slope there


class Fits(NamedTuple):
    theta: np.ndarray  # (values, n + 1, k)
    converged: np.ndarray
    fit_at: Any  # from a value's index to its model


@dataclass(frozen=True)
class Fitter:
    penalty: PenaltyName
    factors: np.ndarray  # that multiply each value: 1, or one for each slope
    arguments: dict[str, Any]  # the other options, apart from those that say what the data is

    def options(self, value: float = 1.0) -> dict[str, Any]:
        return {**self.arguments, self.penalty: value * self.factors}

    def along(self, data: Rows | Compressed, values: np.ndarray) -> Fits:
        options, order = Options.of(self.options()), np.argsort(-values, kind="stable")
        back = np.argsort(order)
        if isinstance(data, Compressed) and options.is_automatic and not options.keeps_history:
            if self.penalty == "l1":
                theta, converged = (part[back] for part in lasso_path(data, values[order], options))
                return Fits(theta, converged, partial(self._refitted, data, values, theta))
            if not options.has_kinks and self.factors.all():
                theta = ridge_path(data, values, options)
                return Fits(theta, np.ones(len(values), bool), partial(self._refitted, data, values, None))
        models: list[Model] = []
        for value in values[order]:
            models.append(self._quietly(data, value, **({"theta0": models[-1].theta} if models else {})))
        models = [models[at] for at in back]
        theta = np.array([as_columns(model.theta) for model in models])
        return Fits(theta, np.array([model.converged for model in models]), models.__getitem__)

    def grid(self, data: Rows | Compressed) -> np.ndarray:
        """From where the penalty does everything down to where it does little."""
        if self.penalty == "l2":
            least, greatest = self._curvatures(data)
            return np.geomspace(greatest * _RIDGE_MARGIN, least / _RIDGE_MARGIN, _VALUES)
        top, rows = self._highest_l1(data), data.used if isinstance(data, Rows) else data.rows
        return np.geomspace(top, top * (_L1_RANGE if rows > data.features else _WIDE_L1_RANGE), _VALUES)

    def _highest_l1(self, data: Rows | Compressed) -> float:
        """The least at which no penalised slope is pulled away from 0."""
        options = Options.of(self.options())
        theta = self._null_fit(data, options)
        if isinstance(data, Compressed):
            problem, spread = data.as_factor().problem(Penalty(), options.intercept), data.as_factor().spread
            residual = predictions(theta, problem.X, problem.ones) - problem.y
            first = int(options.intercept)  # an intercept leaves nothing in the row of means
            gradient = np.asarray(problem.X)[first:].T @ residual[first:]
        else:
            gradient, spread = Gradients(data, options).at(theta), column_spreads(data)
        l2, kinks = options.penalty(data.features, spread)
        assert kinks is not None
        pull = kinks._replace(l1=np.zeros_like(kinks.l1)).pull(theta[1:], gradient + l2 * theta[1:])
        ratios = np.divide(pull, kinks.l1, out=np.zeros_like(pull), where=(kinks.l1 > 0) & (theta[1:] == 0))
        margin = _NULL_FIT_ERROR if theta.any() else 0
        return float(ratios.max()) * (1 + margin) if ratios.max() > 0 else 1.0

    def _null_fit(self, data: Rows | Compressed, options: Options) -> np.ndarray:
        """With every penalised slope as near to 0 as it may be. The squared loss needs no intercept for this."""
        if options.is_squared and options.bounds is None and self.factors.all():
            return np.zeros((data.features + 1, data.width - data.features))
        plain = replace(self, arguments={name: value for name, value in self.arguments.items() if name in _PROBLEM})
        return plain.along(data, np.array([_BEYOND_ANY])).theta[0].astype(np.float64)

    def _curvatures(self, data: Rows | Compressed) -> tuple[float, float]:
        options = Options.of(self.options())
        if isinstance(data, Compressed):
            return curvature_range(data, options)
        spread = column_spreads(data)  # with no factor, the columns' own variances stand in
        l2 = np.broadcast_to(options.penalty(data.features, spread).curvature, data.features)
        ratios = column_scale(spread, np.zeros_like(spread))[l2 > 0] ** 2 / l2[l2 > 0]
        if not (options.is_pinball or options.loss == "huber"):
            return float(np.median(ratios)), float(ratios.max())
        # These losses curve as one over the residuals' size, which is y's at most.
        size = np.nan_to_num(typical_deviation(data.y, data.weights), posinf=1)
        return float(np.median(ratios) / size.max()), float(ratios.max() / size.min())

    def _refitted(self, data: Compressed, values: np.ndarray, theta: np.ndarray | None, at: int) -> Model:
        return fit(data, **{**self.options(values[at]), "theta0": None if theta is None else theta[at]})

    def _quietly(self, data: Rows | Compressed, value: float, **more: Any) -> Model:
        with opened(data, None, {**self.options(value), **more}) as job:
            return fitted(job).model
