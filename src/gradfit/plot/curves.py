"""How runs went: the cost or the error against steps, for single models, for sweeps and over seeds."""

from collections.abc import Mapping
from itertools import cycle, product
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from gradfit.core.history import History
from gradfit.data.synthetic_data import Synthetic
from gradfit.model import Model
from gradfit.plot.canvas import (
    BAND_NOTE,
    MARKERS,
    MEASURES,
    PALETTE,
    Chart,
    Figure,
    Measure,
    Models,
    Runs,
    Style,
    blew_up,
    draw_band,
    ending,
    finish,
    known_fall,
    legend,
    quartiles,
    widen_early_steps,
)
from gradfit.studies.compare.results import expected_risks, known_rate
from gradfit.studies.sweep import Sweep
from gradfit.support.checks import check_choice

_MOST_RISE = 30  # times the starting cost; a run that blows up leaves the frame there
_DASHES = ("-", "--", "-.", ":")  # one for each batch size
_MOST_TICKS = 10
_OUT_OF_FRAME = 1e6  # times the frame's top: stands for the cost of a run that has blown up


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
        theory: whether to draw each method's known rate, or with `population` the exact mean of SGD's first pass.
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
    if theory and not falls_to_zero and population is None:
        raise ValueError("theory tells the distance from the answer, so it needs minimum, optimum or population")
    measure: Measure = "error" if optimum is not None else "cost" if population is None else "excess_risk"
    runs, chart = Runs(models), Chart(ax)
    ax, curves = chart.ax, [_along(path, minimum, optimum, population) for path in runs.paths]
    in_view = [
        curve[cost <= cost[0] + _MOST_RISE * abs(cost[0])] if blew_up(model) else curve
        for model, (_, _, cost, _), curve in zip(runs.models, runs.paths, curves, strict=True)
    ]
    values, last = np.concatenate(in_view), max(model.steps for model in runs.models)
    low, high = values[values > 0].min(initial=np.inf), values.max()
    is_log = (minimum or values.min() >= 0) and high > 10 * low
    look: Style = {"lw": 0.8} if runs.is_many else {"marker": "o", "ms": 4, "markevery": [-1]}
    for path, curve, style, marker in zip(runs.paths, curves, runs.styles, cycle(MARKERS)):
        style |= {} if runs.is_many or isinstance(models, Sweep) else {"marker": marker}
        shown = np.clip(curve, low if is_log else -np.inf, 1e30 * abs(high))  # or axes overflow
        ax.plot(path.step, shown, **(look | style))
    ax.set_yscale("log" if is_log else "linear")
    ax.ignore_existing_data_limits = True
    ax.update_datalim([(0, low if is_log else values.min()), (max(last, 1), high)])
    ax.locator_params("x", integer=True)
    if not falls_to_zero:
        widen_early_steps(ax, last)
    ax.autoscale_view()
    if theory:
        for model, path, curve, style in zip(runs.models, runs.paths, curves, runs.styles, strict=True):
            known = known_fall(measure, known_rate(model), path.step, curve[0])
            if population:
                known = expected_risks(model, population, path.step)
            chart.draw_theory(path.step, known, style["color"])
    runs.explain(ax, chart.theory_entry, **chart.legend_place)
    status = ": converged" if runs.models[0].converged else ending(runs.models[0])
    notes = [f"stopped at step {last:,}{status}"] if len(runs.models) == 1 else []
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


def bands(
    x: ArrayLike,
    curves: Mapping[Any, ArrayLike],
    *,
    theory: Mapping[Any, ArrayLike] | None = None,
    center: Literal["median", "mean"] = "median",
    xlabel: str = "",
    ylabel: str = "",
    caption: str = "",
    ax: Axes | None = None,
) -> Figure:
    """Measurements of your own over seeds: the median of each curve, and a band for its middle half.

    Args:
        x: the places at which all were measured.
        curves: from a label to an array of shape (seeds, len(x)). The scale is logarithmic if all are positive.
        theory: from some of those labels to a value for each x, drawn dotted. NaN leaves a gap.
        center: "mean" draws the mean and its standard error instead.
        xlabel, ylabel, caption: plain text.
        ax: where to draw. Left out, in a new figure.

    >>> bands([1, 2], {"gd": [[4, 1], [5, 2], [9, 3]]}).axes[0].lines[0].get_ydata()
    array([5., 2.])
    """
    check_choice("center", center, ("median", "mean"))
    places, theory = np.asarray(x, float), theory or {}
    measured = {label: np.atleast_2d(np.asarray(values, float)) for label, values in curves.items()}
    shapes = [values.shape[1:] for values in measured.values()] + [np.shape(values) for values in theory.values()]
    if not measured or places.ndim != 1 or set(shapes) != {places.shape}:
        raise ValueError("curves must hold one or more arrays of shape (seeds, len(x)), and theory of shape (len(x),)")
    if unknown := [label for label in theory if label not in measured]:
        raise ValueError(f"theory has the label {unknown[0]!r}, which no curve has")
    chart = Chart(ax)
    for (label, values), color in zip(measured.items(), cycle(PALETTE)):
        error = values.std(axis=0) / max(len(values) - 1, 1) ** 0.5
        band = quartiles(values) if center == "median" else values.mean(axis=0) + np.outer([-1, 0, 1], error)
        draw_band(chart.ax, places, band, {"color": color})
        chart.entries.append((label, {"color": color}))
    chart.ax.set_yscale("linear" if any((values <= 0).any() for values in measured.values()) else "log")
    for label, style in chart.entries:
        if label in theory:
            chart.draw_theory(places, np.asarray(theory[label], float), style["color"])
    return chart.finish(xlabel, ylabel, [caption, BAND_NOTE if center == "median" else "means, ± one standard error"])


def sweep(result: Sweep, *, minimum: float = 0.0, ax: Axes | None = None) -> Figure:
    """`convergence` for each run of `gradfit.sweep`. Over several seeds, the median and a band for the middle half.

    >>> import gradfit
    >>> len(sweep(gradfit.sweep([1, 2, 3], [3, 5, 7], [0.1, 1.0])).axes[0].lines)
    2
    """
    if len(result) == len(result.learning_rates):
        return convergence(result, minimum=minimum, ax=ax)
    chart, by_rate = Chart(ax), Runs(result)
    color_of_rate = list(zip(result.learning_rates, by_rate.colors, strict=False))
    dash_of_size = list(zip(result.batch_sizes, cycle(_DASHES)))
    top = _MOST_RISE * max(abs(float(path.cost[0]) - minimum) for path in by_rate.paths)
    curves = [_over_seeds(group, minimum, _OUT_OF_FRAME * top) for group in result.groups()]
    values = np.concatenate([costs.ravel() for _, costs in curves])
    low = values[values > 0].min(initial=top)
    for ((_, dash), (_, color)), (steps, costs) in zip(product(dash_of_size, color_of_rate), curves, strict=True):
        draw_band(chart.ax, steps, quartiles(costs.clip(min=low)), {"color": color, "linestyle": dash, "linewidth": 1})
    chart.ax.set(yscale="log", ylim=(low / 1.5, 1.5 * values[values <= top].max(initial=low)))
    entries = []
    if by_rate.is_many:
        by_rate.add_color_bar(chart.ax)
    else:
        entries = [(f"rate {rate:.4g}", {"color": color}) for rate, color in color_of_rate]
    if len(dash_of_size) > 1:
        entries += [(f"batches of {size:,}", {"color": "0.3", "linestyle": dash}) for size, dash in dash_of_size]
    if entries:
        legend(chart.ax, entries, **({"loc": "best"} if by_rate.is_many else chart.legend_place))
    notes = [BAND_NOTE if len(result.seeds) > 1 else "", f"{sum(map(blew_up, result))} of {len(result)} blew up"]
    return finish(chart.ax, "step", MEASURES["cost"] if minimum else "cost", notes=notes)


def grid(result: Sweep, *, minimum: float = 0.0, ax: Axes | None = None) -> Figure:
    """The final J(θ) − `minimum` at each learning rate and batch size: the median over the seeds, grey if it blew up.

    >>> import gradfit
    >>> runs = gradfit.sweep([1, 2, 3], [3, 5, 7], [0.01, 0.1], batch_sizes=[1, 3], max_steps=5)
    >>> grid(runs).axes[0].images[0].get_array().shape
    (2, 2)
    """
    costs = np.ma.masked_invalid(np.median(result.costs, axis=2) - minimum)
    positive = costs.compressed()[costs.compressed() > 0]
    norm = colors.LogNorm(positive.min(), positive.max(), clip=True) if len(positive) else colors.Normalize()
    shown = costs.clip(min=positive.min()) if len(positive) else costs
    ax = Chart(ax).ax
    image = ax.imshow(shown, colormaps["viridis"].with_extremes(bad="0.85"), norm, aspect="auto", origin="lower")
    ax.figure.colorbar(image, ax=ax, pad=0.03).set_label(MEASURES["cost"] if minimum else "final cost")
    ticks = range(0, len(result.learning_rates), -(-len(result.learning_rates) // _MOST_TICKS))
    ax.set_xticks(ticks, [f"{result.learning_rates[at]:.2g}" for at in ticks], fontsize="small")
    ax.set_yticks(range(len(result.batch_sizes)), [f"{size:,}" if size else "all" for size in result.batch_sizes])
    notes = [f"medians of {len(result.seeds)} seeds" if len(result.seeds) > 1 else "", "grey: blew up"]
    return finish(ax, "learning rate", "rows in a batch", notes=notes)


def _over_seeds(models: list[Model], minimum: float, ceiling: float) -> tuple[np.ndarray, np.ndarray]:
    """The steps of the longest run, and each run's cost there. One that ended sooner stays where it ended."""
    paths = Runs(models).paths
    steps = np.asarray(max(paths, key=lambda path: path.step[-1]).step)
    return steps, np.array([np.interp(steps, path.step, np.fmin(path.cost - minimum, ceiling)) for path in paths])
