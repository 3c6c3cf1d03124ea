"""The results of `gradfit.compare`: along a run, against size, and against the condition number."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from matplotlib.axes import Axes

from gradfit.linalg import EPS
from gradfit.plot.canvas import (
    BAND_NOTE,
    MARKERS,
    MEASURES,
    PALETTE,
    Chart,
    Figure,
    Measure,
    Style,
    draw_band,
    known_fall,
    quartiles,
    widen_early_steps,
)
from gradfit.studies.compare.results import Comparison, Timing, Trace, steps_to
from gradfit.support.checks import check_choice

Effort: TypeAlias = Literal["seconds", "steps"]
_LINEAR_RATIO = 30  # times that span more than this need a logarithmic axis


def progress(
    comparison: Comparison,
    *,
    show: Measure = "error",
    against: Effort = "seconds",
    theory: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """How near each method is to the answer as it runs, with a band over the seeds.

    Args:
        comparison: a result of `gradfit.compare`.
        show: the relative "error" in θ, the "cost" above the least, or for synthetic data the "excess_risk".
        against: "seconds" or "steps".
        theory: whether to draw the known rate of each method that has one, or the exact mean excess risk of SGD.
        ax: where to draw. Left out, in a new figure.

    >>> import gradfit
    >>> comparison = gradfit.compare([1, 2, 4], [3, 5, 8], ["gd", "qr"], repeats=1)
    >>> progress(comparison, against="steps", theory=True).axes[0].get_ylabel()
    'relative error in θ'
    """
    if not isinstance(comparison, Comparison):
        raise ValueError("comparison must be a result of gradfit.compare")
    check_choice("show", show, get_args(Measure))
    check_choice("against", against, get_args(Effort))
    if show == "excess_risk" and not comparison.setup.data:
        raise ValueError("only synthetic data has a known excess risk: pass compare the result of gradfit.synthetic")
    chart, styles = Chart(ax), _styles([comparison])
    values = [value for timing in comparison for trial in timing.trials for value in getattr(trial.trace, show)]
    floor = EPS * max(filter(math.isfinite, values), default=1) or EPS  # a logarithmic axis has no room for 0
    ends, theories = [], []
    for timing in comparison:
        style, trials = styles[timing.label], [trial for trial in timing.trials if len(trial.trace.steps)]
        if timing.form == "outside" and against == "steps":
            continue
        chart.entries.append((_with_divergences(timing.label, [timing]), style))
        if not trials:
            continue
        steps, seconds, band = _over_seeds([trial.trace for trial in trials], show, floor)
        x = seconds if against == "seconds" else np.tile(steps, (3, 1))
        draw_band(chart.ax, x, band, {**style, "markevery": [-1]})
        _mark_unfinished(chart.ax, x[1, -1], band[1, -1], timing, style)
        ends.append(x[1, -1])
        if theory and len(steps) > 1:
            rate = float(np.median([trial.known_rate for trial in trials]))
            known, first = known_fall(show, rate, steps, start=band[1, 0]), trials[0]
            if show == "excess_risk" and first.expected_risk is not None:
                known = np.interp(steps, first.trace.steps, np.array(first.expected_risk, float))
            theories.append((x[1], known, style["color"]))
    chart.ax.set_yscale("log")
    if against == "seconds" and ends and max(ends) > _LINEAR_RATIO * min(ends):
        chart.ax.set_xscale("log")
    elif against == "steps" and show == "excess_risk":
        widen_early_steps(chart.ax, max(ends, default=0))
    for line in theories:
        chart.draw_theory(*line)
    return chart.finish(against, MEASURES[show], _caption([comparison], has_bands=comparison.setup.seeds > 1))


def scaling(comparisons: Sequence[Comparison], *, ax: Axes | None = None) -> Figure:
    """Seconds against rows, features or their product, whichever varies, for each method.

    Args:
        comparisons: results of `gradfit.compare`, on data of several sizes.
        ax: where to draw. Left out, in a new figure.

    >>> import gradfit
    >>> sizes = [gradfit.compare(range(rows), range(rows), "qr", repeats=1) for rows in (10, 100)]
    >>> scaling(sizes).axes[0].get_xlabel()
    'rows'
    """
    _check(comparisons)
    varying = [name for name in ("rows", "features") if len({getattr(c, name) for c in comparisons}) > 1] or ["rows"]
    # On a grid, one line through all the points would zigzag, so each width and each kind of data has its own.
    sizes = len(set(map(_size, comparisons)))
    is_grid = len(varying) == 2 and len({c.features for c in comparisons}) < sizes
    repeats_sizes = sizes < len(comparisons)
    shared, points = _shared_conditions(comparisons), []
    for each in comparisons:
        line = [f"features: {each.features:,}"] if is_grid else []
        line += [phrase for phrase in each.conditions[1:] if phrase not in shared] if repeats_sizes else []
        points.append(_PlottedComparison(math.prod(getattr(each, name) for name in varying), ", ".join(line), each))
    return _draw_points(ax, points, " × ".join(varying), "seconds", theory=False)


def conditioning(
    comparisons: Sequence[Comparison], *, show: Effort = "steps", theory: bool = False, ax: Axes | None = None
) -> Figure:
    """The effort to reach `tol` against κ, the condition number of the Hessian of the centred and scaled columns.

    Args:
        comparisons: results of `gradfit.compare`, on data of several condition numbers.
        show: "steps" or "seconds". Methods that take no steps have only seconds.
        theory: whether to draw the steps that each method's known rate would take.
        ax: where to draw. Left out, in a new figure.

    >>> import gradfit
    >>> results = [gradfit.compare(gradfit.synthetic(50, 2, condition=c), methods="gd", repeats=1) for c in (2, 4)]
    >>> conditioning(results, theory=True).axes[0].get_ylabel()
    'steps'
    """
    _check(comparisons)
    check_choice("show", show, get_args(Effort))
    if theory and show != "steps":
        raise ValueError("theory tells the steps and not the seconds, so it needs show='steps'")
    has_sizes = len(set(map(_size, comparisons))) > 1
    points = [_PlottedComparison(each.condition**2, _size(each) if has_sizes else "", each) for each in comparisons]
    return _draw_points(ax, points, "condition number κ of the Hessian", show, theory)


class _PlottedComparison(NamedTuple):
    x: float
    line: str  # the name of the line that it lies on, if each method has several
    comparison: Comparison


def _draw_points(ax: Axes | None, points: list[_PlottedComparison], xlabel: str, show: Effort, theory: bool) -> Figure:
    chart, comparisons = Chart(ax), [point.comparison for point in points]
    dashes = dict(zip(dict.fromkeys(point.line for point in points), cycle(["-", "--", "-.", (0, (5, 1, 1, 1, 1, 1))])))
    lines: dict[str, dict[str, list[tuple[float, Timing]]]] = defaultdict(lambda: defaultdict(list))
    for x, line, comparison in sorted(points, key=lambda point: point.x):
        for timing in comparison:
            if show == "seconds" or timing.takes_steps:
                lines[timing.label][line].append((x, timing))
    if not lines:
        raise ValueError("none of these methods takes steps, so show their seconds")

    theories = []
    for label, style in _styles(comparisons).items():
        if label not in lines:
            continue
        style = {**style, "linestyle": "-"} if len(dashes) > 1 else style
        for line, pairs in lines[label].items():
            places, timings = zip(*pairs, strict=True)
            band = np.transpose([quartiles(_efforts(timing, show)) for timing in timings])
            draw_band(chart.ax, places, band, {**style, "linestyle": dashes[line]} if len(dashes) > 1 else style)
            for x, median, timing in zip(places, band[1], timings, strict=True):
                _mark_unfinished(chart.ax, x, median, timing, style)
            if theory:
                steps = [np.median([steps_to(t.tol, t.known_rate) for t in timing.trials]) for timing in timings]
                theories.append((places, steps, style["color"]))
        every_timing = [timing for pairs in lines[label].values() for _, timing in pairs]
        chart.entries.append((_with_divergences(label, every_timing), style))
    if len(dashes) > 1:
        chart.entries += [(line, {"color": "0.4", "linestyle": dash}) for line, dash in dashes.items()]
    if chart.ax.dataLim.y1 > 0:  # not so if every run diverged
        chart.ax.set(xscale="log", yscale="log")
    for line_of_theory in theories:
        chart.draw_theory(*line_of_theory)
    return chart.finish(xlabel, show, _caption(comparisons, has_bands=True))


def _check(comparisons: Sequence[Comparison]) -> None:
    if not comparisons or not all(isinstance(each, Comparison) for each in comparisons):
        raise ValueError("comparisons must be a list of one or more results of gradfit.compare")


def _size(comparison: Comparison) -> str:
    return comparison.conditions[0]


def _shared_conditions(comparisons: Sequence[Comparison]) -> list[str]:
    return [phrase for phrase in comparisons[0].conditions if all(phrase in each.conditions for each in comparisons)]


def _caption(comparisons: Sequence[Comparison], has_bands: bool) -> list[str]:
    endings = {(timing.status, each.setup.time_limit) for each in comparisons for timing in each}
    limits = sorted(limit for status, limit in endings if status == "time_limit" and limit)
    is_short = any(_fell_short(timing) for each in comparisons for timing in each)
    return [
        *_shared_conditions(comparisons),
        BAND_NOTE if has_bands else "",
        "hollow: did not converge" if is_short else "",
        f"crossed: cut off at {' or '.join(f'{limit:g}' for limit in limits)} s" if limits else "",
    ]


def _styles(comparisons: Sequence[Comparison]) -> dict[str, Style]:
    """By label. A method's two forms share a colour, and steps on all the rows are dashed."""
    timings = [timing for comparison in comparisons for timing in comparison]
    colors = dict(zip(dict.fromkeys(timing.method for timing in timings), cycle(PALETTE)))
    markers = dict(zip(dict.fromkeys(timing.label for timing in timings), cycle(MARKERS)))
    dashes = {"compressed": "-", "direct": "-", "outside": "-", "all rows": "--", "mixed": "-."}
    return {
        t.label: {"color": colors[t.method], "marker": markers[t.label], "ms": 4, "linestyle": dashes[t.form]}
        for t in timings
    }


def _with_divergences(label: str, timings: Sequence[Timing]) -> str:
    ending = "diverged" if timings[0].form != "outside" else "failed"
    diverged = [trial.status == ending for timing in timings for trial in timing.trials]
    if all(diverged):
        return f"{label}: {ending}"
    return f"{label}: {sum(diverged)} of {len(diverged)} {ending}" if any(diverged) else label


def _fell_short(timing: Timing) -> bool:
    return timing.status not in ("converged", "diverged", "time_limit", "failed") and timing.trials[0].tol > 0


def _mark_unfinished(ax: Axes, x: float, y: float, timing: Timing, style: Style) -> None:
    if timing.status == "time_limit":
        ax.plot(x, y, "x", color="black", markersize=8, zorder=3)
    elif _fell_short(timing):
        ax.plot(x, y, style["marker"], color=style["color"], markerfacecolor="white", markersize=7, zorder=3)


def _efforts(timing: Timing, show: Effort) -> Sequence[float]:
    steps = [trial.steps for trial in timing.trials if trial.status != "diverged"]
    return (timing.times if show == "seconds" else steps) or [math.nan]


def _over_seeds(traces: Sequence[Trace], show: Measure, floor: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps up to the median end, and at each the quartiles of the time and the measure. An ended run stays put."""
    first, last = np.median([trace.steps[[0, -1]] for trace in traces], axis=0)
    steps = np.unique(np.clip(np.concatenate([trace.steps for trace in traces]), first, last))
    seconds = [np.interp(steps, trace.steps, trace.seconds) for trace in traces]
    logs = [np.interp(steps, trace.steps, np.log(np.maximum(getattr(trace, show), floor))) for trace in traces]
    return steps, quartiles(seconds), np.exp(quartiles(logs))
