"""The cost over two parameters, with paths on it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.optimize import minimize

from gradfit.core.cost import Problem, compressed_problem, costs
from gradfit.core.history import History
from gradfit.core.losses import LossFunction, LossName, as_loss
from gradfit.core.penalty import Penalty
from gradfit.data.given import DataLike
from gradfit.model import Model
from gradfit.options import Options
from gradfit.plot.canvas import Figure, Models, Runs, blew_up, finish, plain
from gradfit.plot.points import POINTS, position, read
from gradfit.support.jax_settings import own_settings

_GRID_POINTS = 241  # along each side, where the cost takes only a few compressed rows
_COARSE_GRID_POINTS = 61  # where each point takes a pass over the sample
_LEVEL_QUANTILES = (0.03, 0.1, 0.2, 0.32, 0.46, 0.6, 0.74, 0.87)  # of the heights; they space the lines evenly
_BLOWN_UP = 4  # times the starting cost, which on a quadratic is twice as far out


def contours(
    models: Models,
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    l2: float = 0.0,
    loss: LossName | LossFunction = "squared",
    parameters: Sequence[int | str] | None = None,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Figure:
    """Level lines of the cost over two parameters, with each model's path.

    Args:
        models: one fitted with `history`, or a sequence or a dictionary of them.
        X, y, weights, l2, loss: those of the fit.
        parameters: two entries of theta, by number or name. The others stay at the lowest point of any path.
        target: which of several, by number or name.
        ax: where to draw. Left out, in a new figure.

    >>> import gradfit
    >>> model = gradfit.fit([1, 2, 3], [3, 5, 8], history=True)
    >>> contours(model, [1, 2, 3], [3, 5, 8]).axes[0].get_ylabel()
    'slope of x1'
    """
    return Bowl(models, X, y, parameters, target, weights=weights, l2=l2, loss=loss).contours(ax or Figure().subplots())


def surface(
    models: Models,
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    l2: float = 0.0,
    loss: LossName | LossFunction = "squared",
    parameters: Sequence[int | str] | None = None,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Figure:
    """As `contours`, with the same arguments, in three dimensions.

    >>> import gradfit
    >>> model = gradfit.fit([1, 2, 3], [3, 5, 8], history=True)
    >>> surface(model, [1, 2, 3], [3, 5, 8]).axes[0].name
    '3d'
    """
    if ax is not None and ax.name != "3d":
        raise ValueError("a surface needs axes made with projection='3d'")
    bowl = Bowl(models, X, y, parameters, target, weights=weights, l2=l2, loss=loss)
    return bowl.surface(ax or Figure(6, 5).add_subplot(projection="3d"))


class Section:
    """Through `theta`, along the two entries of it in `pair`, for one target."""

    def __init__(
        self,
        model: Model,
        theta: np.ndarray,
        pair: list[int],
        target: int,
        X: DataLike,
        y: ArrayLike | None,
        *,
        weights: ArrayLike | None,
        l2: float,
        loss: LossName | LossFunction,
    ) -> None:
        self.loss = as_loss(loss)
        self._penalty = Options.of({"l2": l2, "loss": loss}).penalty(len(theta) - 1)
        if (fitted := model.checkpoint and model.checkpoint.penalty) and (fitted.kinks or np.ndim(fitted.l2)):
            self._penalty = fitted  # which `l2` alone can't describe
        # The fixed slopes act as one column, so width costs little.
        slopes = [index for index in pair if index]
        fixed = np.where(np.isin(range(len(theta)), pair), 0, theta)[1:]
        directions = [np.eye(1, len(fixed), index - 1)[0] for index in slopes]
        if fixed.any():
            directions.append(fixed / np.linalg.norm(fixed))
        self._basis = basis = np.transpose(directions)
        self._theta = np.append(theta[0], theta[1:] @ basis)
        self._free = [slopes.index(index) + 1 if index else 0 for index in pair]

        self.data = points, note, whole = read(model, X, y, weights, basis)
        if whole and self.loss.is_quadratic:
            problem = compressed_problem(whole.as_factor(), Penalty(), intercept=True)
            self.note, self.has_every_row = "", True
        else:
            problem = Problem(
                X=points.X,
                y=points.y,
                ones=1.0,
                weights=points.weights[:, None],
                total_weight=points.weights.sum(),
                penalty=Penalty(),
            )
            self.note, self.has_every_row = note, len(points.y) < POINTS
        self._problem = problem._replace(y=problem.y[:, [target]])

    @own_settings()
    def cost(self, pairs: np.ndarray) -> np.ndarray:
        """At each pair of values. They go through `costs` side by side, as targets do."""
        thetas = np.tile(self._theta[:, None], pairs.size // 2)
        thetas[self._free] = pairs.reshape(-1, 2).T
        penalties = self._penalty.cost(np.vstack([thetas[:1], self._basis @ thetas[1:]]))
        return np.asarray(costs(thetas, self._problem, self.loss) + penalties)


class Bowl:
    """A section of the cost on a grid that spans the paths and the minimum."""

    def __init__(
        self,
        models: Models,
        X: DataLike,
        y: ArrayLike | None,
        parameters: Sequence[int | str] | None = None,
        target: int | str = 0,
        *,
        weights: ArrayLike | None,
        l2: float,
        loss: LossName | LossFunction,
    ) -> None:
        self.runs = runs = Runs(models)
        model, names = runs.models[0], ["intercept", *runs.models[0].names]
        default = (0, 1) if model.has_intercept or len(names) == 2 else (1, 2)
        pair = [position("a parameter", choice, names) for choice in parameters or default]
        if len(pair) != 2 or pair[0] == pair[1] or any(other.names != model.names for other in runs.models):
            raise ValueError("a bowl needs two different parameters, of models with the same features")
        self.target = position("target", target, model.targets)
        self.labels = [f"slope of {names[index]}" if index else "intercept" for index in pair]
        self.name = "cost" if len(model.targets) == 1 else f"cost of {model.targets[self.target]}"

        lowest = min(runs.paths, key=lambda path: np.nanmin(path.cost))
        theta = np.atleast_3d(lowest.theta)[np.nanargmin(lowest.cost), :, self.target].astype(float)
        self.section = Section(model, theta, pair, self.target, X, y, weights=weights, l2=l2, loss=loss)
        self.cost = self.section.cost
        fitted_parameters = len(model.theta if model.has_intercept else model.coef)
        self.notes = ["a slice" if fitted_parameters > 2 else "", self.section.note]
        self.paths = [np.atleast_3d(path.theta)[:, pair, self.target].astype(float) for path in runs.paths]
        self.near = [_points_near_the_bowl(run, path) for run, path in zip(runs.models, runs.paths, strict=True)]
        self._frame(theta[pair], moves=np.array([model.has_intercept or index > 0 for index in pair]))

        found, wanted = self.cost(theta[pair])[0], np.nanmin(lowest.cost)
        can_tell = self.section.has_every_row and len(model.targets) == 1
        # Loose enough for a path in float32, and for a cost that is all rounding.
        if can_tell and not np.isclose(found, wanted, rtol=1e-3, atol=1e-6 * np.ptp(self.heights)):
            remedy = "pass the rows, weights, l2 and loss of the fit"
            raise ValueError(f"this is not the cost that was descended ({found:.6g} against {wanted:.6g}); {remedy}")

    def _frame(self, best: np.ndarray, moves: np.ndarray) -> None:
        """Find the minimum, and lay a grid over it and the paths."""
        visited = np.vstack([path[:near] for path, near in zip(self.paths, self.near, strict=True)])
        unit = np.where(visited.any(axis=0), abs(visited).max(axis=0), 1)
        stride = np.where(moves, unit, 0)
        found = minimize(lambda step: self.cost(best + step * stride)[0], [0, 0], method="Powell", tol=1e-10)
        self.minimum = best + found.x * stride
        self.notes.append(f"★ least {self.name} {found.fun:.4g}")
        low, high = np.sort(np.vstack([visited, self.minimum]), axis=0)[[0, -1]]
        # Leave a margin of a fifth. Along an axis where the paths hardly move, show enough for the cost to rise.
        depth = abs(self.cost(np.array([path[0] for path in self.paths])).max() - found.fun) or 1
        rise = abs(self.cost(self.minimum + np.diag(unit)) - found.fun)
        half = np.maximum(0.7 * (high - low), 0.08 * unit * (depth / np.where(rise > 0, rise, depth)) ** 0.5)
        count = _GRID_POINTS if self.section.loss.is_quadratic else _COARSE_GRID_POINTS
        sides = (low + high) / 2 + half * np.linspace(-1, 1, count)[:, None]
        self.grid = np.meshgrid(*sides.T)
        self.heights = np.array([self.cost(row) for row in np.stack(self.grid, axis=-1)])

    def contours(self, ax: Axes) -> Figure:
        levels = np.unique(np.quantile(self.heights, _LEVEL_QUANTILES))
        greys = [str(1 - 0.025 * at) for at in range(len(_LEVEL_QUANTILES) + 1)]
        bands = ax.contourf(*self.grid, self.heights, levels, colors=greys, extend="both")
        ax.contour(bands, colors="0.6", linewidths=0.5)
        ax.set_autoscale_on(False)  # so that a run that blew up leaves the frame
        self._draw_paths(ax, np.transpose, beyond=1)
        self.runs.explain(ax)
        return finish(ax, *self.labels, notes=[*self.notes, f"lines from {levels[0]:.3g} to {levels[-1]:.3g}"])

    def surface(self, ax: Any) -> Figure:
        ax.computed_zorder = False  # or the surface hides the paths
        ax.plot_surface(*self.grid, self.heights, rcount=30, ccount=30, color="w", edgecolor="0.5", lw=0.2, alpha=0.4)
        self._draw_paths(ax, lambda points: (*points.T, self.cost(points)), beyond=0)
        self.runs.explain(ax, loc="upper right")
        ax.view_init(28, -35)
        ax.set_box_aspect(None, zoom=0.9)
        ax.locator_params(nbins=4)
        plain(ax.zaxis.label, self.name)
        return finish(ax, *self.labels, notes=self.notes)

    def _draw_paths(self, ax: Any, place: Callable[[np.ndarray], Any], beyond: int) -> None:
        for path, near, style in zip(self.paths, self.near, self.runs.styles, strict=True):
            # The shorter a path on the page, the higher it lies, so that no zigzag buries it.
            layer = 3 + 1 / (1 + abs(np.diff(path[:near], axis=0) / np.ptp(self.grid, axis=(1, 2))).sum())
            ax.plot(*place(path[: near + beyond]), **style, lw=1 if len(self.paths) > 1 else 1.5, zorder=layer)
            ax.plot(*place(path[:1]), "o", color=style["color"], markerfacecolor="white", zorder=5)
            ax.plot(*place(path[near - 1 : near]), "o" if near == len(path) else "", c=style["color"], ms=4, zorder=5)
        ax.plot(*place(self.minimum[None]), "k*", markersize=11, markeredgecolor="white", mew=0.5, zorder=6)


def _points_near_the_bowl(model: Model, path: History) -> int:
    """How many may set the scale of the figure: those before a blow-up."""
    is_near = path.cost <= _BLOWN_UP * abs(path.cost[0])
    return int(is_near.argmin()) if blew_up(model) and not is_near.all() else len(path.cost)
