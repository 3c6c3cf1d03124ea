"""The rows against the model. One pass over data of any size keeps what a figure needs."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, dates
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from gradfit.core.history import History
from gradfit.data.compressed import Compressed, compress_chunk
from gradfit.data.given import DataLike, Given
from gradfit.data.rows import Rows
from gradfit.data.tables import Reading, is_series, is_table, without_advice_for_a_fit
from gradfit.linalg import Array, as_columns
from gradfit.model import Model
from gradfit.plot.canvas import BLUE, RED, Figure, blew_up, finish, legend
from gradfit.support.jax_settings import own_settings
from gradfit.support.output import counted

_EARLIER_LINES = 6  # about as many greys as can be told apart
_MOST_VECTOR_POINTS = 2000  # more would make a PDF or an SVG large and slow
POINTS = 10_000  # more would only darken a scatter plot
_BLOCK = 2**14  # rows; a product converts its whole operand to float64


class Points(NamedTuple):
    """Those with the smallest random keys are a uniform sample, however the data is split."""

    keys: np.ndarray
    X: np.ndarray  # times the basis
    y: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray


class PlotData(NamedTuple):
    points: Points
    note: str  # what was left out
    whole: Compressed | None  # every row, times the basis


def fit(
    model: Model,
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Figure:
    """The points, the fitted line and the lines on the way. With more features, observed against predicted.

    Args:
        model: the result of `gradfit.fit`.
        X, y, weights: as for `gradfit.fit`. Of many rows, a random 10,000 are drawn.
        target: which of several, by number or name.
        ax: where to draw. Left out, in a new figure.

    >>> import gradfit
    >>> model = gradfit.fit([1, 2, 3], [3, 5, 8])
    >>> fit(model, [1, 2, 3], [3, 5, 8]).axes[0].get_xlabel()
    'x1'
    """
    index = position("target", target, model.targets)
    return draw_fit(ax or Figure(5).subplots(), model, read(model, X, y, weights), index)


def residuals(
    model: Model,
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Figure:
    """y − h(x) against h(x). The arguments are those of `plot.fit`.

    >>> import gradfit
    >>> model = gradfit.fit([1, 2, 3], [3, 5, 8])
    >>> residuals(model, [1, 2, 3], [3, 5, 8]).axes[0].get_ylabel()
    'residual'
    """
    index = position("target", target, model.targets)
    return draw_residuals(ax or Figure(5).subplots(), model, read(model, X, y, weights), index)


def draw_fit(ax: Axes, model: Model, data: PlotData, target: int) -> Figure:
    name, x, y = model.targets[target], data.points.X[:, 0], data.points.y[:, target]
    if len(model.coef) > 1:
        _scatter(ax, _predicted(model, data, target), y, data)
        ax.locator_params("x", nbins=4)
        ax.axline((y.mean(), y.mean()), slope=1, color=RED)
        return finish(ax, f"predicted {name}", f"observed {name}", notes=[data.note])
    _scatter(ax, x, y, data)
    ends, entries = np.array([x.min(), x.max()]), []
    if not blew_up(model):
        ax.plot(ends, heights(model.theta[None], target, ends)[0], color=RED, linewidth=2, zorder=3)
        entries.append(("fit" if model.converged else f"step {model.steps:,} ({model.status})", {"color": RED}))
    if model.history is not None and (steps := _draw_earlier_lines(ax, model, model.history, target, ends, y)):
        noun = "step" if len(steps) == 1 else "steps"
        entries.insert(0, (f"{noun} {', '.join(map(str, steps))}", {"color": "0.6"}))
    if model.schema and model.schema.features[0].kind == "date":
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(maxticks=7))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    if entries:
        legend(ax, entries, loc="upper right" if model.coef.ravel()[target] < 0 else "upper left")
    return finish(ax, model.names[0], name, notes=[data.note])


def draw_residuals(ax: Axes, model: Model, data: PlotData, target: int) -> Figure:
    predicted = _predicted(model, data, target)
    _scatter(ax, predicted, data.points.y[:, target] - predicted, data)
    ax.axhline(0, color=RED)
    ax.locator_params("x", nbins=4)
    return finish(ax, f"predicted {model.targets[target]}", "residual", notes=[data.note])


def heights(thetas: Array, target: int, x: np.ndarray) -> np.ndarray:
    """Of each line of one feature, at each x."""
    with np.errstate(all="ignore"):
        return np.atleast_3d(thetas)[..., target] @ np.stack([np.ones_like(x), x])


def _draw_earlier_lines(
    ax: Axes, model: Model, path: History, target: int, ends: np.ndarray, y: np.ndarray
) -> list[int]:
    """Returns the steps that it drew."""
    lines, spread = heights(path.theta, target, ends), np.ptp(y) or 1
    shown, limits = np.arange(min(len(lines), _EARLIER_LINES)), (y.min() - 0.3 * spread, y.max() + 0.3 * spread)
    if not blew_up(model):  # evenly spaced on the page, not in time: most steps hardly move the line
        gap = abs(lines - lines[-1]).max(axis=1)
        shown = np.unique(
            [np.argmax(gap <= level) for level in min(gap[0], 2 * spread) * np.linspace(1, 0.1, _EARLIER_LINES + 1)]
        )
        shown = shown[gap[shown] > 0.01 * spread]  # any nearer would hide behind the fitted line
    for line, color in zip(lines[shown], colormaps["Greys"](np.linspace(0.35, 0.7, len(shown))), strict=True):
        ax.plot(ends, line, color=color, linewidth=1, zorder=1)
    bottom, top = limits if blew_up(model) else np.clip(ax.get_ylim(), *limits)
    ax.set_ylim(bottom, top)
    return path.step[shown].tolist()


def _predicted(model: Model, data: PlotData, target: int) -> np.ndarray:
    if blew_up(model):
        raise ValueError("this run diverged, so it predicts nothing; plot its convergence instead")
    return data.points.predicted[:, target]


def _scatter(ax: Axes, x: np.ndarray, y: np.ndarray, data: PlotData) -> None:
    """A point's area shows its weight. The more points, the smaller and fainter, by rules that were set by eye."""
    weights = data.points.weights
    area = np.clip(2000 / len(x) ** 0.7, 4, 28) * np.clip(weights / weights.mean(), 0.1, 10)
    alpha = np.clip(12 / len(x) ** 0.45, 0.2, 1)
    ax.scatter(x, y, area, color=BLUE, alpha=alpha, linewidths=0, rasterized=len(x) > _MOST_VECTOR_POINTS, zorder=2)


@own_settings()
@without_advice_for_a_fit()
def read(model: Model, X: Any, y: Any, weights: Any, basis: np.ndarray | None = None) -> PlotData:
    """A uniform sample of the rows. With a basis for the slopes, all of them are also compressed in it."""
    if model.schema and is_series(X) and len(model.schema.features) == 1:
        X = X.to_frame(model.schema.features[0].name)  # as in `predict`, its own name doesn't matter
    source = Given(X, y, weights, missing="drop", like=model.schema)
    if is_table(X):  # as the fit read it
        source = replace(source, reading=Reading.of(model.checkpoint.arguments if model.checkpoint else {}))
    data = source.open()
    if isinstance(data, Compressed):
        raise ValueError("plots need the rows, which compressed data doesn't hold")
    columns = np.eye(len(model.coef), 1) if basis is None else basis
    points, whole = None, None
    rng, used, dropped = np.random.default_rng(0), 0, 0
    for rows in [data] if isinstance(data, Rows) else data:
        rows = _in_columns_of(model, rows)
        used, dropped = used + rows.used, dropped + rows.omissions.rows
        if not rows.used:
            continue
        points = _joined(points, _drawn(model, rows, columns, rng.random(len(rows))))
        if basis is not None:
            part = _compressed(rows, basis)
            whole = part if whole is None else whole + part
    if points is None:
        raise ValueError("there are no rows to draw")
    notes = [f"random {POINTS:,} of {used:,} rows"] if used > POINTS else []
    if dropped:
        notes.append(f"{counted(dropped, 'incomplete row')} left out")
    return PlotData(points, "; ".join(notes), whole)


def position(name: str, choice: int | str, names: list[str]) -> int:
    """Of a target or a parameter, given by number or by name."""
    if choice not in names and choice not in range(len(names)):
        raise ValueError(f"{name} must be a number below {len(names)} or one of {names[:20]}, not {choice!r}")
    return names.index(choice) if isinstance(choice, str) else int(choice)


def _drawn(model: Model, rows: Rows, basis: np.ndarray, keys: np.ndarray) -> Points:
    weights = np.ones(len(rows)) if rows.weights is None else np.ravel(rows.weights)
    count = min(POINTS, rows.used)
    chosen = np.argpartition(np.where(weights > 0, keys, np.inf), count - 1)[:count]
    X = rows.X[chosen]
    with np.errstate(all="ignore"):  # theta may have blown up
        predicted = X @ as_columns(model.coef) + model.intercept
        y = np.asarray(rows.y[chosen])
        return Points(keys=keys[chosen], X=X @ basis, y=y, predicted=predicted, weights=weights[chosen])


def _joined(kept: Points | None, new: Points) -> Points:
    parts = [new] if kept is None else [new, kept]
    joined = Points._make(np.concatenate(arrays, dtype=float) for arrays in zip(*parts, strict=True))
    order = np.argsort(joined.keys)[:POINTS]
    return Points._make(values[order] for values in joined)


def _compressed(rows: Rows, basis: np.ndarray) -> Compressed:
    X = np.vstack([rows.X[start : start + _BLOCK] @ basis for start in range(0, len(rows), _BLOCK)])
    return compress_chunk(Rows(X, np.asarray(rows.y), None if rows.weights is None else np.asarray(rows.weights)))


def _in_columns_of(model: Model, rows: Rows) -> Rows:
    if rows.schema and model.schema:
        if model.schema | replace(rows.schema, targets=model.schema.targets) != model.schema:
            raise ValueError("the data has text levels that the model has not seen")
        rows = rows.recoded(model.schema)
    wanted, found = (len(model.coef), len(model.targets)), (rows.features, rows.y.shape[1])
    if found != wanted:
        raise ValueError(f"the model has {wanted} features and targets, but the data has {found}")
    return rows
