"""Figures of several panels."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from gradfit.core.arrays import as_columns
from gradfit.core.checks import check_count
from gradfit.core.losses import LossFunction, LossName
from gradfit.data.sources import DataLike
from gradfit.files import drafting
from gradfit.model import Model
from gradfit.plot.bowl import Bowl
from gradfit.plot.canvas import BLUE, RED, Figure, finish
from gradfit.plot.curves import convergence
from gradfit.plot.points import draw_fit, draw_residuals, heights
from gradfit.plot.sample import read

_MOST_TARGETS = 4  # rows of panels that fit on a page
_MOST_SLOPES = 15  # labels that fit beside a panel
_MOST_FRAMES = 300  # all are held in memory until the GIF is written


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
    if model.status == "diverged":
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
    ax.set_yticks(range(len(slopes)), model.names[: len(slopes)], parse_math=False, usetex=False)
    notes = ["± 2 standard errors"] if np.isfinite(stderr).any() else []
    if len(model.coef) > len(slopes):
        notes.append(f"the first {len(slopes)} of {len(model.coef):,}")
    finish(ax, f"slope for {model.targets[target]}", notes=notes)
