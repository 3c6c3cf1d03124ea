"""What defines a run, split by whether a change to it recompiles."""

from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from gradfit.core.arrays import Array, namespace
from gradfit.core.cost import Problem
from gradfit.core.losses import Loss
from gradfit.core.methods import Method, Tuning
from gradfit.core.objective import Objective, Pool
from gradfit.core.preconditioner import Precondition, Preconditioner
from gradfit.core.start import Start
from gradfit.core.typical import typical_deviation

StopName: TypeAlias = Literal["error", "cost_change", "validation"]


class Recipe(NamedTuple):
    """What is compiled into the loop."""

    method: Method
    precondition: Precondition
    start: Start
    stop: StopName
    history_points: int
    on_rows: bool = False  # whether the cost is that of the rows, and not of a compressed problem
    centres: bool = True  # whether to subtract the means from X itself, which copies it
    may_be_flat: bool = True  # whether the bowl may have flat directions
    measures: bool = True  # whether the curvature is known, and with it the error


class Settings(NamedTuple):
    """The numbers that steer a run."""

    loss: Loss
    tuning: Tuning
    tol: Array
    max_steps: Array
    theta0: Array | None
    seed: Array | None  # for mini-batches
    first_step: Array  # of this call; a resumed run has taken some already


class Task(NamedTuple):
    """What the compiled loop takes as arguments."""

    problem: Problem
    preconditioner: Preconditioner
    settings: Settings
    pool: Pool | None = None  # for mini-batches
    validation: Problem | None = None

    def objective(self, recipe: Recipe) -> Objective:
        objective = Objective.of(
            self.problem, self.settings.loss, self.preconditioner, recipe.precondition, recipe.centres
        )
        pool = self.pool or objective.pool
        return replace(
            objective,
            pool=pool._replace(rows=pool.rows._replace(penalty=self.problem.penalty)),
            seed=self.settings.seed,
            validation=self.validation,
            may_be_flat=recipe.may_be_flat,
        )


def for_the_rows(preconditioner: Preconditioner, rows: Problem, loss: Loss) -> Preconditioner:
    """For a descent on the rows themselves, whose answer owes nothing to the factor's rounding."""
    xp = namespace(preconditioner.unexplained)
    preconditioner = preconditioner._replace(rounding=0.0)
    if loss.is_quadratic:
        return preconditioner
    # Outliers swell y's spread and the least-squares residual. They must not make every slope look negligible.
    y_scale = xp.minimum(preconditioner.y_scale, xp.asarray(typical_deviation(rows.y, rows.weights)))
    return preconditioner._replace(y_scale=y_scale, unexplained=xp.zeros_like(preconditioner.unexplained))
