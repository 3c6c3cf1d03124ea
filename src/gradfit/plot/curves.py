"""The cost, the error or the excess risk of fitted models, against steps."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from gradfit.core.history import History
from gradfit.data.synthetic_data import Synthetic
from gradfit.plot.canvas import (
    MEASURES,
    Chart,
    Figure,
    Measure,
    Models,
    Runs,
    blew_up,
    finish,
    known_fall,
    widen_early_steps,
)
from gradfit.studies.rates import known_rate
from gradfit.studies.sweep import Sweep

MOST_RISE = 30  # times the starting cost; a run that blows up leaves the frame there


def convergence(
    models: Models,
    *,
    minimum: float = 0.0,
    optimum: ArrayLike | None = None,
    population: Synthetic | None = None,
    theory: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """J(θ) − `minimum`, the error in θ or the excess risk at each step, dashed where the run blew up.

    Args:
        models: one fitted with `history`, or a sequence or a dictionary of them.
        minimum: the least possible cost. With it, linear convergence is a straight line.
        optimum: θ*, to draw ‖θ − θ*‖ / ‖θ*‖ in place of the cost.
        population: synthetic data, to draw its excess risk in place of the cost.
        theory: whether to draw each method's known rate. Mini-batches and averages have none.
        ax: where to draw. Left out, in a new figure.

    >>> import gradfit
    >>> model = gradfit.fit([1, 2, 3], [3, 5, 8], history=True)
    >>> convergence(model).axes[0].get_ylabel()
    'cost'
    """
    if [bool(minimum), optimum is not None, population is not None].count(True) > 1:
        raise ValueError("minimum, optimum and population each choose what to draw, so pass only one")
    if population is not None and not isinstance(population, Synthetic):
        raise ValueError("population must be a result of gradfit.synthetic")
    falls_to_zero = bool(minimum) or optimum is not None
    if theory and not falls_to_zero:
        raise ValueError("theory tells the distance from the answer, so it needs minimum or optimum")
    measure: Measure = "error" if optimum is not None else "cost" if population is None else "excess_risk"
    runs, chart, in_view = Runs(models), Chart(ax), []
    ax, curves = chart.ax, [_along(path, minimum, optimum, population) for path in runs.paths]
    for model, (_, _, cost, _), curve in zip(runs.models, runs.paths, curves, strict=True):
        in_view.append(curve[cost <= cost[0] + MOST_RISE * abs(cost[0])] if blew_up(model) else curve)
    values, last = np.concatenate(in_view), max(model.steps for model in runs.models)
    low, high = values[values > 0].min(initial=np.inf), values.max()
    is_log = (minimum or values.min() >= 0) and high > 10 * low
    look: dict[str, Any] = {"lw": 0.8} if runs.is_many else {"marker": "o", "ms": 4, "markevery": [-1]}
    for path, curve, style in zip(runs.paths, curves, runs.styles, strict=True):
        shown = np.clip(curve, low if is_log else -np.inf, 1e30 * abs(high))  # or axes overflow
        ax.plot(path.step, shown, **style, **look)
    ax.set_yscale("log" if is_log else "linear")
    ax.ignore_existing_data_limits = True
    ax.update_datalim([(0, low if is_log else values.min()), (max(last, 1), high)])
    ax.locator_params("x", integer=True)
    if not falls_to_zero:
        widen_early_steps(ax, last)
    ax.autoscale_view()
    if theory:
        for model, path, curve, style in zip(runs.models, runs.paths, curves, runs.styles, strict=True):
            chart.draw_theory(path.step, known_fall(measure, known_rate(model), path.step, curve[0]), style["color"])
    runs.explain(ax, chart.theory_entry, **chart.legend_place)
    notes = [f"stopped at step {last:,}: {runs.models[0].status}"] if len(runs.models) == 1 else []
    if isinstance(models, Sweep):
        notes = [f"stable below rate {models.stable_rate:.4g}"] if np.isfinite(models.stable_rate) else []
        notes.append(f"{sum(map(blew_up, models))} of {len(models)} blew up (dashed)")
    return finish(ax, "step", "cost" if measure == "cost" and not minimum else MEASURES[measure], notes=notes)


def _along(path: History, minimum: float, optimum: ArrayLike | None, population: Synthetic | None) -> np.ndarray:
    with np.errstate(all="ignore"):  # theta may have blown up
        if population is not None:
            return np.asarray(population.excess_risk(path.theta))
        if optimum is None:
            return np.asarray(path.cost, float) - minimum
        best = np.asarray(optimum, float)
        if best.shape != path.theta.shape[1:]:
            raise ValueError(f"optimum must be shaped as theta, {path.theta.shape[1:]}; not {best.shape}")
        return np.linalg.norm((path.theta - best).reshape(len(path.step), -1), axis=1) / (np.linalg.norm(best) or 1)
