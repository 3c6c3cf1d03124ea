"""The runs of a sweep: their paths, and a grid of where they ended."""

from itertools import product

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes

from gradfit.model import Model
from gradfit.plot.canvas import MEASURES, Chart, Figure, Runs, blew_up, finish, legend
from gradfit.plot.curves import MOST_RISE, convergence
from gradfit.plot.spread import BAND_NOTE, draw_band, quartiles
from gradfit.studies.sweep import Sweep

_DASHES = ("-", "--", "-.", ":")  # one for each batch size
_MOST_TICKS = 10
_OUT_OF_FRAME = 1e6  # times the frame's top: stands for the cost of a run that has blown up


def sweep(result: Sweep, *, minimum: float = 0.0, ax: Axes | None = None) -> Figure:
    """`convergence` for each run of `gradfit.sweep`. Over several seeds, the median and a band for the middle half.

    >>> import gradfit
    >>> len(sweep(gradfit.sweep([1, 2, 3], [3, 5, 7], [0.1, 1.0])).axes[0].lines)
    2
    """
    if len(result) == len(result.learning_rates):
        return convergence(result, minimum=minimum, ax=ax)
    groups, chart, count = result.groups(), Chart(ax), len(result.learning_rates)
    by_rate = Runs(result)
    top = MOST_RISE * max(abs(float(path.cost[0]) - minimum) for path in by_rate.paths)
    curves = [_over_seeds(group, minimum, _OUT_OF_FRAME * top) for group in groups]
    values = np.concatenate([costs.ravel() for _, costs in curves])
    low = values[values > 0].min(initial=top)
    for (size, rate), (steps, costs) in zip(product(range(len(result.batch_sizes)), range(count)), curves, strict=True):
        style = {"color": by_rate.colors[rate], "linestyle": _DASHES[size % len(_DASHES)], "linewidth": 1.0}
        draw_band(chart.ax, steps, quartiles(costs.clip(min=low)), style)
    chart.ax.set(yscale="log", ylim=(low / 1.5, 1.5 * values[values <= top].max(initial=low)))
    entries = []
    if by_rate.is_many:
        chart.ax.figure.colorbar(by_rate.shades, ax=chart.ax, format="%g", pad=0.03).set_label("learning rate")
    else:
        entries = [(f"rate {result.learning_rates[at]:.4g}", {"color": by_rate.colors[at]}) for at in range(count)]
    if len(result.batch_sizes) > 1:
        for at, batch_size in enumerate(result.batch_sizes):
            entries.append((f"batches of {batch_size:,}", {"color": "0.3", "linestyle": _DASHES[at % len(_DASHES)]}))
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
    has_blown_up = np.reshape([blew_up(model) for model in result], result.costs.shape)
    costs = np.ma.masked_invalid(np.median(np.where(has_blown_up, np.inf, result.costs), axis=2) - minimum)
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
