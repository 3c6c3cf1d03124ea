"""The cost as a function of two parameters, with the others held fixed."""

import numpy as np
from numpy.typing import ArrayLike

from gradfit.core.cost import Problem, costs
from gradfit.core.jax_settings import own_settings
from gradfit.core.losses import LossFunction, LossName, as_loss
from gradfit.core.penalty import Penalty
from gradfit.data.sources import DataLike
from gradfit.model import Model
from gradfit.options import Options
from gradfit.plot.sample import POINTS, read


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
        self.loss, penalty = as_loss(loss), Penalty()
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
            problem = whole.as_factor().problem(penalty, intercept=True)
            self.note, self.has_every_row = "", True
        else:
            problem = Problem(
                X=points.X,
                y=points.y,
                ones=1.0,
                weights=points.weights[:, None],
                total_weight=points.weights.sum(),
                penalty=penalty,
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
