"""The rows against the model."""

from typing import Any

import numpy as np
from matplotlib import colormaps, dates

from gradfit.core.history import History
from gradfit.model import Model
from gradfit.plot.canvas import BLUE, RED, Figure, blew_up, finish, legend
from gradfit.plot.sample import Sample, position, read


def fit(model: Model, X: Any, y: Any = None, *, weights: Any = None, target: Any = 0, ax: Any = None) -> Figure:
    """The points, the fitted line and the lines on the way. With more features, observed against predicted."""
    index = position("target", target, model.targets)
    return draw_fit(ax or Figure(5).subplots(), model, read(model, X, y, weights), index)


def residuals(model: Model, X: Any, y: Any = None, *, weights: Any = None, target: Any = 0, ax: Any = None) -> Figure:
    """Observed minus predicted, against predicted."""
    index = position("target", target, model.targets)
    return draw_residuals(ax or Figure(5).subplots(), model, read(model, X, y, weights), index)


def draw_fit(ax: Any, model: Model, sample: Sample, target: int) -> Figure:
    name, x, y = model.targets[target], sample.points.X[:, 0], sample.points.y[:, target]
    if len(model.coef) > 1:
        _scatter(ax, _predicted(model, sample, target), y, sample)
        ax.locator_params("x", nbins=4)
        ax.axline((y.mean(), y.mean()), slope=1, color=RED)
        return finish(ax, f"predicted {name}", f"observed {name}", notes=[sample.note])
    _scatter(ax, x, y, sample)
    ends, entries = np.array([x.min(), x.max()]), []
    if model.status != "diverged":
        ax.plot(ends, heights(model.theta[None], target, ends)[0], color=RED, linewidth=2, zorder=3)
        entries.append(("fit" if model.converged else f"step {model.steps:,} ({model.status})", {"color": RED}))
    if model.history is not None and (steps := _draw_earlier_lines(ax, model, model.history, target, ends, y)):
        entries.insert(0, (f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}", {"color": "0.6"}))
    if model.schema and model.schema.features[0].kind == "date":
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(maxticks=7))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    if entries:
        legend(ax, entries, loc="upper right" if model.coef.ravel()[target] < 0 else "upper left")
    return finish(ax, model.names[0], name, notes=[sample.note])


def draw_residuals(ax: Any, model: Model, sample: Sample, target: int) -> Figure:
    predicted = _predicted(model, sample, target)
    _scatter(ax, predicted, sample.points.y[:, target] - predicted, sample)
    ax.axhline(0, color=RED)
    ax.locator_params("x", nbins=4)
    return finish(ax, f"predicted {model.targets[target]}", "residual", notes=[sample.note])


def heights(thetas: np.ndarray, target: int, x: np.ndarray) -> np.ndarray:
    """Of each line of one feature, at each x."""
    with np.errstate(all="ignore"):
        return np.atleast_3d(thetas)[..., target] @ np.stack([np.ones_like(x), x])


def _draw_earlier_lines(
    ax: Any, model: Model, path: History, target: int, ends: np.ndarray, y: np.ndarray
) -> list[int]:
    """Returns the steps that it drew."""
    lines, spread = heights(path.theta, target, ends), np.ptp(y) or 1
    shown, limits = np.arange(min(len(lines), 6)), (y.min() - 0.3 * spread, y.max() + 0.3 * spread)
    if not blew_up(model):  # evenly spaced on the page, not in time: most steps hardly move the line
        gap = abs(lines - lines[-1]).max(axis=1)
        shown = np.unique([np.argmax(gap <= level) for level in min(gap[0], 2 * spread) * np.linspace(1, 0.1, 7)])
        shown = shown[gap[shown] > 0.01 * spread]
    for line, color in zip(lines[shown], colormaps["Greys"](np.linspace(0.35, 0.7, len(shown))), strict=True):
        ax.plot(ends, line, color=color, linewidth=1, zorder=1)
    ax.set_ylim(limits if blew_up(model) else np.clip(ax.get_ylim(), *limits))
    return path.step[shown].tolist()


def _predicted(model: Model, sample: Sample, target: int) -> np.ndarray:
    if model.status == "diverged":
        raise ValueError("this run diverged, so it predicts nothing; plot its convergence instead")
    return sample.points.predicted[:, target]


def _scatter(ax: Any, x: np.ndarray, y: np.ndarray, sample: Sample) -> None:
    """A point's area shows its weight."""
    weights = sample.points.weights
    area = np.clip(2000 / len(x) ** 0.7, 4, 28) * np.clip(weights / weights.mean(), 0.1, 10)
    alpha = np.clip(12 / len(x) ** 0.45, 0.2, 1)
    ax.scatter(x, y, area, color=BLUE, alpha=alpha, linewidths=0, rasterized=len(x) > 2000, zorder=2)
