"""The fits along a path: on compressed rows all at once where that can be done, and otherwise one by one."""

from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.arrays import as_columns, reciprocal
from gradfit.core.by_hand import gradient_on_a_factor
from gradfit.core.penalty import Penalty
from gradfit.core.preconditioner import column_scale, precondition
from gradfit.core.rank import unexamined_space
from gradfit.core.result import Result
from gradfit.core.typical import typical_deviation
from gradfit.data.compressed import Compressed
from gradfit.data.moments import column_spreads
from gradfit.data.passes import Source
from gradfit.data.rows import Rows
from gradfit.job import opened
from gradfit.messages import outcome, reported
from gradfit.model import Model
from gradfit.options import Options
from gradfit.routes import routes
from gradfit.solve.paths import curvature_range, lasso_path, ridge_path
from gradfit.solve.plan import Controls, Plan
from gradfit.solve.running import in_the_loop, solved
from gradfit.studies.path.results import PenaltyName
from gradfit.working_set import Gradients

_PROBLEM = ("intercept", "l2", "bounds", "standardize", "loss")
_VALUES, _MORE_VALUES, _MOST_VALUES = 100, 20, 1_000
_MATTERS = 1e-4  # of the score: a smaller gain over the last few values shows that the penalty no longer does
_PERFECT = 1e-20  # of the first score
_L1_RANGE, _WIDE_L1_RANGE = 1e-3, 1e-2  # with no more rows than columns, a lower penalty only interpolates
_RIDGE_MARGIN = 1e3  # past the curvature at either end, where the penalty does everything or nothing
_BEYOND_ANY = 1e30  # l1
_NULL_FIT_ERROR = 1e-9  # the highest l1 is this much higher, so that an inexact pull frees no slope there


class Fits(NamedTuple):
    theta: np.ndarray  # (values, n + 1, k)
    is_short: np.ndarray  # of the answer
    fit_at: Any  # from a value's index to its model


@dataclass(frozen=True)
class Fitter:
    penalty: PenaltyName
    factors: np.ndarray  # that multiply each value: 1, or one for each slope
    arguments: dict[str, Any]  # the other options, apart from those that say what the data is

    def options(self, value: float = 1.0) -> dict[str, Any]:
        return {**self.arguments, self.penalty: value * self.factors}

    def along(self, source: Source, values: np.ndarray, is_fold: bool = False) -> Fits:
        options, order = Options.of(self.options()), np.argsort(-values, kind="stable")
        back, route = np.argsort(order), routes(source.shape, options)[0]
        is_plain = route.form == "compressed" and route.is_automatic and not options.keeps_history
        if is_plain and (self.penalty == "l1" or not options.has_kinks):
            spec, controls = options.parts()
            theta, is_short, fit_at = self._on_a_factor(source, values[order], Plan(spec, route, controls), is_fold)
            return Fits(theta[back], is_short[back], lambda at: fit_at(back[at]))
        models: list[Model] = []
        for value in values[order]:
            models.append(self._fitted(source, value, theta0=models[-1].theta if models else None)[0])
        theta = np.array([as_columns(models[at].theta) for at in back])
        is_short = np.array([_falls_short(models[at], options, is_fold) for at in back])
        return Fits(theta, is_short, lambda at: models[back[at]])

    def _on_a_factor(self, source: Source, values: np.ndarray, plan: Plan, is_fold: bool) -> Fits:
        """The values fall. Only those for which the factor isn't enough read the rows again, as `fit` would."""
        rough, factor = (
            (lasso_path if self.penalty == "l1" else ridge_path)(source.whole, values, plan),
            Source.of(source.whole),
        )
        is_sure, theta, is_short = rough.is_near, rough.theta.copy(), np.zeros(len(values), bool)
        if not is_fold:
            with np.errstate(all="ignore"):
                sizes = precondition(source.whole.as_factor(), Penalty(), plan.spec.intercept, unexamined_space)
            is_sure = rough.is_sure(sizes, plan.controls.tolerance())

        def fitted(at: int, source: Source) -> tuple[Model, list[Warning]]:
            return self._fitted(source, values[at], jax.tree.map(itemgetter(at), rough.runs))

        finished = {}
        for at in np.flatnonzero(~is_sure).tolist():
            model = fitted(at, factor)[0]
            if not model.converged and source.again is not None:
                model = finished[at] = fitted(at, source)[0]
            theta[at], is_short[at] = as_columns(model.theta), _falls_short(model, plan.controls, is_fold)
        return Fits(theta, is_short, lambda at: finished.get(at) or reported(*fitted(at, factor)))

    def grid(self, data: Rows | Compressed) -> np.ndarray:
        """From where the penalty does everything down to where it does little."""
        if self.penalty == "l2":
            least, greatest = self._curvatures(data)
            return np.geomspace(greatest * _RIDGE_MARGIN, least / _RIDGE_MARGIN, _VALUES)
        top, rows = self._highest_l1(data), data.used if isinstance(data, Rows) else data.rows
        return np.geomspace(top, top * (_L1_RANGE if rows > data.features else _WIDE_L1_RANGE), _VALUES)

    def further(self, data: Rows | Compressed, grid: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Lower values, while the best one may lie there."""
        lately = scores[-_MORE_VALUES // 2 :]
        is_falling = scores.argmin() == len(grid) - 1 and lately[0] > (1 + _MATTERS) * lately[-1] > _PERFECT * scores[0]
        if self.penalty == "l1" and not is_falling and not self.arguments.get("standardize"):
            spread = column_spreads(data) if isinstance(data, Rows) else np.asarray(data.as_factor().spread)
            reach = np.asarray(spread * reciprocal(self.factors))[
                spread * self.factors > 0
            ]  # a small column comes in late
            is_falling = len(reach) > 0 and grid[-1] > grid[0] * _WIDE_L1_RANGE * reach.min() / reach.max()
        count = _MORE_VALUES if is_falling and len(grid) < _MOST_VALUES else 0
        return grid[-1] * (grid[1] / grid[0]) ** np.arange(1, count + 1)

    def _highest_l1(self, data: Rows | Compressed) -> float:
        """The least at which no penalised slope is pulled away from 0."""
        options = Options.of(self.options())
        theta = self._null_fit(data, options)
        if isinstance(data, Compressed):
            problem, spread = data.as_factor().problem(Penalty(), options.intercept), data.as_factor().spread
            if options.intercept:  # it leaves nothing in the row of means
                problem = problem._replace(X=np.asarray(problem.X)[1:], y=problem.y[1:], ones=0 * problem.y[1:, :1])
            gradient = gradient_on_a_factor(theta, problem)[0][1:]
        else:
            gradient, spread = Gradients(data, options).at(theta), column_spreads(data)
        l2, kinks = options.penalty(data.features, lambda: spread)
        pull = kinks._replace(l1=np.zeros_like(kinks.l1)).pull(theta[1:], gradient + l2 * theta[1:])
        ratios = np.divide(pull, kinks.l1, out=np.zeros_like(pull), where=(kinks.l1 > 0) & (theta[1:] == 0))
        margin = _NULL_FIT_ERROR if theta.any() else 0
        return float(ratios.max()) * (1 + margin) if ratios.max() > 0 else 1.0

    def _null_fit(self, data: Rows | Compressed, options: Options) -> np.ndarray:
        """With every penalised slope as near to 0 as it may be. The squared loss needs no intercept for this."""
        if options.is_squared and options.bounds is None and self.factors.all():
            return np.zeros((data.features + 1, data.width - data.features))
        plain = replace(self, arguments={name: value for name, value in self.arguments.items() if name in _PROBLEM})
        return plain.along(Source.of(data), np.array([_BEYOND_ANY])).theta[0].astype(np.float64)

    def _curvatures(self, data: Rows | Compressed) -> tuple[float, float]:
        options = Options.of(self.options())
        if isinstance(data, Compressed):
            return curvature_range(data, options)
        spread = column_spreads(data)  # with no factor, the columns' own variances stand in
        l2 = np.broadcast_to(options.penalty(data.features, lambda: spread).curvature, data.features)
        ratios = column_scale(spread, np.zeros_like(spread))[l2 > 0] ** 2 / l2[l2 > 0]
        if not (options.is_pinball or options.loss == "huber"):
            return float(np.median(ratios)), float(ratios.max())
        # These losses curve as one over the residuals' size, which is y's at most.
        size = np.nan_to_num(typical_deviation(data.y, data.weights), posinf=1)
        return float(np.median(ratios) / size.max()), float(ratios.max() / size.min())

    def _fitted(
        self, source: Source, value: float, descended: Result | None = None, theta0: Any = None
    ) -> tuple[Model, list[Warning]]:
        with opened(
            source.described, None, self.options(value) | ({} if theta0 is None else {"theta0": theta0})
        ) as job:
            job = job._replace(source=source) if source.whole else job
            (spec, controls), found = job.options.parts(), routes(job.source.shape, job.options)
            if descended:
                found = [found[0]._replace(solver=partial(in_the_loop, descended=descended))]
            return outcome(job, solved(job.source, spec, found, controls))


def _falls_short(model: Model, controls: Controls, is_fold: bool) -> bool:
    """A fold is only scored, and what rounding leaves undecided in θ changes no prediction."""
    if model.status == "stalled":
        return not (is_fold and model.error < np.inf)
    return model.status == "max_steps" and bool(controls.tol != 0)
