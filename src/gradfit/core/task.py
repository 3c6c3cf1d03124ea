"""What defines a run, split by whether a change to it recompiles."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp

from gradfit.core.cost import Problem
from gradfit.core.curvature import Curvature, Start, measure
from gradfit.core.losses import Loss
from gradfit.core.methods import Method, Tuning
from gradfit.core.objective import Objective, Point, Pool
from gradfit.linalg import Array, Scalar, namespace, typical_deviation
from gradfit.linalg.preconditioner import Precondition, Preconditioner

StopName: TypeAlias = Literal["error", "cost_change", "validation"]
_LATE = 10**6  # the update whose momentum stands for a schedule's


@dataclass(frozen=True)
class Pace:
    """How a method's updates make up the loop's steps. Here each is one update on all the rows; see also `Batches`."""

    def steps(self, method: Method, objective: Objective, state: Any, step: Array, count: Any) -> tuple[Array, Any]:
        """`count` steps from this one on, which is at most the `stride`."""
        return method.step(objective, state.point, state.memory, state.tuning)

    def stride(self, objective: Objective, step: Array) -> Array | int:
        """The most steps to take before the run is judged again."""
        return 1

    def steps_per_epoch(self, objective: Objective) -> Array | int:
        return 1

    def singly(self) -> "Pace":
        """The same steps with a stride of 1, in loops of fixed length, which reverse mode can differentiate."""
        return self

    def curvature(self, objective: Objective) -> Curvature:
        """That a rate of gradfit's own must suit."""
        return measure(objective)

    def noise(self, objective: Objective) -> Scalar:
        """The curvature that drawing rows adds."""
        return 0.0

    def with_own_memory(self, memory: Any, blank: Point) -> Any:
        return memory


ALL_ROWS = Pace()


class Recipe(NamedTuple):
    """What is compiled into the loop."""

    method: Method
    precondition: Precondition
    start: Start
    stop: StopName
    history_points: int
    pace: Pace = ALL_ROWS
    chooses_rate: bool = True  # or else the user did
    on_rows: bool = False  # whether the cost is that of the rows, and not of a compressed problem
    centres: bool = True  # whether to subtract the means from X itself, which copies it
    may_be_flat: bool = True  # whether the bowl may have flat directions
    measures: bool = True  # whether the curvature is known, and with it the error

    def needs_curvature(self, given: Tuning) -> bool:
        """Whether a constant was left out, and so comes from the data."""
        takes = self.method.traits.takes
        return (self.chooses_rate and "learning_rate" in takes) or (given.momentum is None and "momentum" in takes)

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        if not self.measures:
            return given
        is_exact = self.method.traits.is_linear and self.pace == ALL_ROWS and objective.loss.is_quadratic
        if is_exact and given.learning_rate is not None and not given.varies:
            given = given._replace(stable_rate=self.stable_rate(objective, given))
        if self.needs_curvature(given):
            given = given._replace(curvature=(self.pace.curvature if self.chooses_rate else measure)(objective))
        return self.method.tune(objective, given)

    def stable_rate(self, objective: Objective, given: Tuning) -> Array:
        """The rate above which plain descent, or this momentum, diverges on a quadratic."""
        curvature, noise, traits = measure(objective), self.pace.noise(objective), self.method.traits
        rate, given = 2 / (curvature.greatest + noise), given.at(jnp.int32(_LATE), curvature.greatest)
        # A momentum left out depends on the rate in turn. Each round at least halves the gap between the two.
        for _ in range(("momentum" in traits.takes) * (12 if given.momentum is None else 1)):
            beta = self.method.tune(objective, given._replace(learning_rate=rate, curvature=curvature)).momentum
            overshoot = 1 + 2 * beta if traits.looks_ahead else 1
            rate = 2 / (curvature.greatest * overshoot / (1 + beta) + noise / (1 - beta))
        return rate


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
