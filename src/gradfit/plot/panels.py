"""Figures that lay out their own panels: of a model, of a path of penalties, and of a check of derivatives."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from gradfit.core.losses import LossFunction, LossName
from gradfit.data.given import DataLike
from gradfit.linalg import as_columns
from gradfit.model import Model
from gradfit.plot.bowl import Bowl
from gradfit.plot.canvas import BLUE, LITERAL, PALETTE, RED, Figure, blew_up, finish, legend
from gradfit.plot.curves import convergence
from gradfit.plot.points import draw_fit, draw_residuals, heights, read
from gradfit.studies.path import Path
from gradfit.studies.verify.report import Report
from gradfit.support.checks import check_count
from gradfit.support.output import drafting

_MOST_TARGETS = 4  # rows of panels that fit on a page
_MOST_SLOPES = 15  # labels that fit beside a panel
_MOST_FRAMES = 300  # all are held in memory until the GIF is written
_MOST_LINES = 200


def overview(
    model: Model,
    X: DataLike | None = None,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    l2: float = 0.0,
    loss: LossName | LossFunction = "squared",
) -> Figure:
    """The panels that suit the model, a row for each target.

    Args:
        model: the result of `gradfit.fit`. With `history`, the descent is drawn too.
        X, y, weights, l2, loss: those of the fit. Without X, the slopes are drawn in place of the rows.

    >>> import gradfit
    >>> model = gradfit.fit([1, 2, 3], [3, 5, 8])
    >>> [ax.get_ylabel() for ax in overview(model, [1, 2, 3], [3, 5, 8]).axes]
    ['y', 'residual']
    """
    has_path, targets = model.history is not None, len(model.targets)
    if X is not None and has_path and model.theta.shape == (2,) and model.has_intercept:
        return _descent(model, Bowl(model, X, y, weights=weights, l2=l2, loss=loss))
    if blew_up(model):
        return convergence(model)
    shown, data = range(min(targets, _MOST_TARGETS)), None if X is None else read(model, X, y, weights)
    panels = ["fit{}"] if X is None else ["fit{}", "residuals{}"]
    if has_path:
        panels.append("cost")  # one panel, as high as all the rows
    layout = [[panel.format(at) for panel in panels] for at in shown]
    figure = Figure(max(4 * len(panels), 5), 0.5 + 3 * len(layout))
    axes = figure.subplot_mosaic(layout)  # type: ignore[arg-type]
    for at in shown:
        if data is None:
            _draw_slopes(axes[f"fit{at}"], model, at)
        else:
            draw_fit(axes[f"fit{at}"], model, data, at)
            draw_residuals(axes[f"residuals{at}"], model, data, at)
    if has_path:
        convergence(model, ax=axes["cost"])
    if targets > _MOST_TARGETS:
        figure.suptitle(f"the first {_MOST_TARGETS} of {targets:,} targets", fontsize="small")
    return figure


def animate(
    model: Model,
    X: DataLike,
    y: ArrayLike | None,
    path: str | os.PathLike[str],
    *,
    frames: int = 40,
    weights: ArrayLike | None = None,
    l2: float = 0.0,
    loss: LossName | LossFunction = "squared",
    parameters: Sequence[int | str] | None = None,
    target: int | str = 0,
) -> Figure:
    """Save the descent as a GIF, and return its last frame.

    Args:
        model, X, y, weights, l2, loss, parameters, target: as for `contours`.
        path: the file to write.
        frames: the most to draw.

    >>> import gradfit
    >>> model = gradfit.fit([1, 2, 3], [3, 5, 8], history=True)
    >>> len(animate(model, [1, 2, 3], [3, 5, 8], "descent.gif", frames=2).axes)
    3
    """
    check_count("frames", frames, 2, _MOST_FRAMES)
    if not os.fspath(path).lower().endswith(".gif"):
        raise ValueError(f"an animation is saved as a GIF, so its path must end in .gif, unlike {path}")
    bowl = Bowl(model, X, y, parameters, target, weights=weights, l2=l2, loss=loss)
    figure, (steps, thetas, costs, _) = _descent(model, bowl), bowl.runs.paths[0]
    # For each panel, what its marker shows at each point of the path.
    tracks: list[Any] = [bowl.paths[0][:, :, None], np.transpose([steps, costs])[:, :, None]]
    if len(model.coef) == 1:
        x = np.sort(bowl.section.data.points.X[:, 0])[[0, -1]]
        tracks.insert(0, [(x, line) for line in heights(thetas, bowl.target, x)])
    markers = [ax.plot([], [], "k-o", scalex=False, scaley=False, zorder=9)[0] for ax in figure.axes]
    title, writer = figure.suptitle("step"), PillowWriter(fps=8)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # or the panels would shift from frame to frame
    with drafting(path) as draft, writer.saving(figure, draft, dpi=80):
        # Most of the movement is in the first steps.
        for at in np.unique(np.geomspace(1, min(bowl.near[0] + 1, len(steps)), frames).round().astype(int) - 1):
            for marker, track in zip(markers, tracks, strict=True):
                marker.set_data(*track[at])
            title.set_text(f"step {steps[at]:,}")
            writer.grab_frame()
    return figure


def _descent(model: Model, bowl: Bowl) -> Figure:
    count = 3 if len(model.coef) == 1 else 2
    *line, levels, cost = Figure(4 * count, 3.6).subplots(1, count)
    for ax in line:
        draw_fit(ax, model, bowl.section.data, bowl.target)
    bowl.contours(levels)
    return convergence(model, ax=cost)


def _draw_slopes(ax: Axes, model: Model, target: int) -> None:
    slopes, stderr = (as_columns(values)[1 : _MOST_SLOPES + 1, target] for values in (model.theta, model.stderr))
    ax.errorbar(slopes, range(len(slopes)), xerr=2 * stderr, fmt="o", color=BLUE)
    ax.axvline(0, color=RED, linewidth=1)
    ax.set_ylim(len(slopes) - 0.5, -0.5)
    ax.locator_params("x", nbins=4)
    ax.set_yticks(range(len(slopes)), model.names[: len(slopes)], **LITERAL)
    notes = ["± 2 standard errors"] if np.isfinite(stderr).any() else []
    if len(model.coef) > len(slopes):
        notes.append(f"the first {len(slopes)} of {len(model.coef):,}")
    finish(ax, f"slope for {model.targets[target]}", notes=notes)


def path(result: Path, *, target: int = 0) -> Figure:
    """Each slope against the penalty. With folds, also the mean score, one standard error each way, and the best value.

    Args:
        result: of `gradfit.path`.
        target: whose slopes to draw, by position, if there are several.

    >>> import gradfit
    >>> len(path(gradfit.path(*gradfit.synthetic(50, 3).arrays(), folds=5)).axes)
    2
    """
    height, panels = (3.8, 1) if result.scores is None else (6.0, 2)
    axes = Figure(6.6, height).subplots(panels, sharex=True, squeeze=False)[:, 0]
    order = np.argsort(result.values)
    values, slopes = result.values[order], np.atleast_3d(result.theta)[order, 1:, target]
    largest = np.argsort(-abs(slopes).max(axis=0), kind="stable")[:_MOST_LINES]
    named, others = largest[: len(PALETTE)], largest[len(PALETTE) :]
    if len(others):
        axes[0].plot(values, slopes[:, others], color="0.75", linewidth=0.6)
    entries = []
    for index, color in zip(named, PALETTE, strict=False):
        axes[0].plot(values, slopes[:, index], color=color)
        entries.append((result.names[index], {"color": color}))
    legend(axes[0], entries)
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


def verify(report: Report) -> Figure:
    """The error of central differences, and the Taylor remainder |J(θ + h·d) − J(θ) − h·∇J·d|, against the step h.

    With a right gradient the remainder falls as h² until rounding takes over. With a wrong one it falls only as h,
    and the differences' error stays level.

    Args:
        report: the result of `gradfit.verify`.

    >>> import gradfit
    >>> verify(gradfit.verify([1, 2, 3], [3, 5, 8])).axes[1].get_ylabel()
    'Taylor remainder'
    """
    if not isinstance(report, Report) or not report.checks:
        raise ValueError("report must be a result of gradfit.verify whose functions ran and returned the right shapes")
    steps, errors, remainders = report.curves
    left, right = Figure(8.4, 3.4).subplots(1, 2)
    styles = dict(zip(errors, [{"color": BLUE, "lw": 3, "alpha": 0.6}, {"color": RED, "lw": 1.2}], strict=False))
    for ax, curves in ((left, errors), (right, remainders)):
        for name, values in curves.items():
            ax.loglog(steps, np.where(values > 0, values, np.nan), **styles[name])
    guide = {"color": "0.4", "ls": ":", "lw": 1}
    shown = steps[len(steps) // 2 :]
    right.loglog(shown, 0.03 * (next(iter(remainders.values()))[-1] or 1) * shown**2, **guide)
    legend(right, [*styles.items(), ("slope 2", guide)], loc="upper left")
    finish(left, "step h", "relative error of central differences", notes=[f"checked in {report.precision}"])
    return finish(right, "step h", "Taylor remainder", notes=["all checks agree" if report.ok else "mismatch"])
