"""The slopes along a path of penalties, and their cross-validated scores."""

import numpy as np

from gradfit.plot.canvas import BLUE, PALETTE, Figure, finish, legend
from gradfit.studies.path.results import Path

_MOST_LINES = 200


def path(result: Path, *, target: int = 0) -> Figure:
    """Each slope against the penalty. With folds, also the mean score, one standard error each way, and the best value.

    Args:
        result: of `gradfit.path`.
        target: whose slopes to draw, by position, if there are several.

    >>> import gradfit
    >>> len(path(gradfit.path(*gradfit.synthetic(50, 3).arrays(), folds=5)).axes)
    2
    """
    figure = Figure(6.6, 3.8 if result.scores is None else 6.0)
    axes = figure.subplots(1 if result.scores is None else 2, sharex=True, squeeze=False)[:, 0]
    order = np.argsort(result.values)
    values, slopes = result.values[order], np.atleast_3d(result.theta)[order, 1:, target]
    largest = np.argsort(-abs(slopes).max(axis=0), kind="stable")[:_MOST_LINES]
    named, others = largest[: len(PALETTE)], largest[len(PALETTE) :]
    if len(others):
        axes[0].plot(values, slopes[:, others], color="0.75", linewidth=0.6)
    for index, color in zip(named, PALETTE, strict=False):
        axes[0].plot(values, slopes[:, index], color=color)
    legend(axes[0], [(result.names[index], {"color": color}) for index, color in zip(named, PALETTE, strict=False)])
    if values[0] > 0 or not values.any():
        axes[0].set_xscale("log" if values.any() else "linear")
    else:
        axes[0].set_xscale("symlog", linthresh=values[values > 0][0])
    note = f"the {_MOST_LINES} largest of {slopes.shape[1]:,}" if slopes.shape[1] > _MOST_LINES else ""
    if result.scores is None:
        return finish(axes[0], result.penalty, "slope", notes=[note])

    finish(axes[0], "", "slope", notes=[note])
    mean, margin = result.mean_scores[order], result.scores.std(axis=0, ddof=1)[order] / len(result.scores) ** 0.5
    axes[1].plot(values, mean, color=BLUE)
    axes[1].fill_between(values, mean - margin, mean + margin, color=BLUE, alpha=0.2, linewidth=0)
    for ax in axes:
        ax.axvline(result.best_value, color="0.3", linestyle=":")
    notes = [f"{len(result.scores)} folds, one standard error shaded", f"best at {result.best_value:.4g}"]
    return finish(axes[1], result.penalty, result.measure, notes=notes)
