"""The ways to take a step. To add one, write a `Method` and name it in `METHODS`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp

from gradfit.core.arrays import Array, Scalar, next_count, reciprocal
from gradfit.core.curvature import Curvature, measure
from gradfit.core.objective import Objective, Point
from gradfit.core.optax_update import optax, schedule_free_part, updated
from gradfit.core.start import Start, at_the_mean, at_zero
from gradfit.protocols import Optimizer, Schedule

DescentName: TypeAlias = Literal["auto", "gd", "momentum", "nesterov", "cg", "adam", "lbfgs", "sgd", "svrg"]


class Tuning(NamedTuple):
    """A method's constants. The user gives some, and `Method.tune` fills in those that it needs."""

    learning_rate: Array | None = None
    momentum: Array | None = None
    first_averaged: Array | None = None  # the first update that counts in the mean
    curvature: Curvature | None = None
    stable_rate: Array | None = None  # only where a higher rate is certain to diverge
    hessian: Array | None = None  # of the squared loss, for the proximal methods
    curvature_bound: Array | None = None


@dataclass(frozen=True)
class Method:
    """All that the loop knows of an optimizer. It is compiled in, so its numbers travel apart, as a `Tuning`."""

    chooses_rate: bool = True
    schedule: Schedule | None = None
    in_batches: bool = False

    takes: ClassVar[tuple[str, ...]] = ("learning_rate", "batch_size", "average")  # the options that apply to it
    needs_quadratic: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False  # in the gradients, so that `stable_rate` is exact
    is_safeguarded: ClassVar[bool] = False  # so that a rising cost is no sign of divergence
    estimates_error: ClassVar[bool] = False  # until asked for it exactly, on a point that is evaluated afresh
    treats_entries_alike: ClassVar[bool] = True  # so that more columns of zeros change no step

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        tuning = self.constants(given._replace(curvature=measure(objective)))
        if self.is_linear and objective.loss.is_quadratic and given.learning_rate is not None:
            return tuning._replace(stable_rate=self.stable_rate(objective, given))
        return tuning

    def constants(self, given: Tuning) -> Tuning:
        """What was left out, from the curvature."""
        return given

    def needs_curvature(self, given: Tuning) -> bool:
        """Whether a constant was left out, and so comes from the data."""
        return self.chooses_rate and "learning_rate" in self.takes

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> Any:
        """The method's memory before its first step."""
        raise NotImplementedError

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, Any]:
        """The next φ and the next memory."""
        raise NotImplementedError

    def steps(
        self, objective: Objective, point: Point, memory: Any, tuning: Tuning, step: Array, count: Array | int
    ) -> tuple[Array, Any]:
        """`count` steps from this one on, which is at most the `stride`."""
        return self.step(objective, point, memory, tuning)

    def stride(self, objective: Objective, step: Array) -> Array | int:
        """The most steps that it would take before the run is judged again."""
        return 1

    def steps_per_epoch(self, objective: Objective) -> Array | int:
        return 1

    def singly(self) -> "Method":
        """The same steps with a stride of 1, in loops of fixed length, which reverse mode can differentiate."""
        return self

    def evaluate(self, objective: Objective, phi: Array, memory: Any) -> Point:
        return objective.at(phi)

    def error(self, objective: Objective, point: Point, memory: Any, tuning: Tuning, exactly: bool) -> Array:
        """The relative error in θ."""
        return objective.error(point.phi, point.gradient, exactly)

    def findings(self, objective: Objective, point: Point, memory: Any) -> dict[str, Array]:
        """Any fields of the `Result` that only this method can fill."""
        return {}

    def stable_rate(self, objective: Objective, given: Tuning, noise: Scalar = 0.0) -> Array:
        """The rate above which plain descent diverges on a quadratic. `noise` is the curvature that batches add."""
        return 2 / (measure(objective).greatest + noise)

    @property
    def stays_at_first(self) -> bool:
        """Whether a step on the loop's first turn, whose gradient is zero, would leave φ where it is."""
        return self.is_linear and not self.schedule

    @property
    def default_start(self) -> Start:
        return at_zero

    @property
    def patience(self) -> int:
        """Epochs without a gain before a run that chose its own rate has stalled."""
        return 20

    @property
    def may_warm_up(self) -> bool:
        return self.schedule is not None


@dataclass(frozen=True, kw_only=True)
class Wrapper(Method):
    """A method built around another, whose constants and habits it shares."""

    inner: Method

    def constants(self, given: Tuning) -> Tuning:
        return self.inner.constants(given)

    def needs_curvature(self, given: Tuning) -> bool:
        return self.inner.needs_curvature(given)

    def stable_rate(self, objective: Objective, given: Tuning, noise: Scalar = 0.0) -> Array:
        return self.inner.stable_rate(objective, given, noise)

    @property
    def treats_entries_alike(self) -> bool:  # type: ignore[override]
        return self.inner.treats_entries_alike

    @property
    def default_start(self) -> Start:
        return self.inner.default_start

    @property
    def patience(self) -> int:
        return self.inner.patience

    @property
    def may_warm_up(self) -> bool:
        return self.inner.may_warm_up


class GradientDescent(Method):
    """θ ← θ − α∇J."""

    is_linear = True

    def step(self, objective: Objective, point: Point, count: Any, tuning: Tuning) -> tuple[Array, Any]:
        alpha = self.rate(count, tuning, point.phi)
        return point.phi - alpha * point.gradient, next_count(count) if self.schedule else None

    def rate(self, count: Any, tuning: Tuning, phi: Array) -> Array:
        return jnp.asarray(self.schedule(count) if self.schedule else tuning.learning_rate, phi.dtype)

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> Any:
        return jnp.int32(0) if self.schedule else None

    def constants(self, given: Tuning) -> Tuning:
        if not self.chooses_rate or given.curvature is None:
            return given
        least, greatest = given.curvature
        # 2 / (L + μ) is the best rate, but as μ vanishes it nears the unstable 2 / L. So stop at about 1.9 / L.
        return given._replace(learning_rate=2 / (greatest + jnp.maximum(least, greatest / 20)))


class _Optax(Method):
    def transformation(self, tuning: Tuning) -> Optimizer:
        """Built while tracing, so that a new rate doesn't recompile."""
        raise NotImplementedError

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> Any:
        return self.transformation(tuning).init(phi)

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, Any]:
        return updated(self.transformation(tuning), objective, point, memory)


class Momentum(_Optax):
    """The heavy ball (Polyak, 1964). Left out, the rate is 1 / L, and the momentum damps μ's direction critically."""

    takes = ("learning_rate", "momentum", "batch_size", "average")
    is_linear = True
    nesterov: ClassVar[bool] = False

    def transformation(self, tuning: Tuning) -> Optimizer:
        rate: Any = self.schedule or tuning.learning_rate
        return optax().sgd(rate, tuning.momentum, nesterov=self.nesterov)

    def constants(self, given: Tuning) -> Tuning:
        assert given.curvature is not None
        rate = 1 / given.curvature.greatest if given.learning_rate is None else given.learning_rate
        if given.momentum is not None:
            return given._replace(learning_rate=rate)
        slowest = jnp.sqrt(jnp.minimum(given.curvature.least * rate, 1))
        momentum = (1 - slowest) / (1 + slowest) if self.nesterov else (1 - slowest) ** 2
        return given._replace(learning_rate=rate, momentum=momentum)

    def needs_curvature(self, given: Tuning) -> bool:
        return self.chooses_rate or given.momentum is None

    def stable_rate(self, objective: Objective, given: Tuning, noise: Scalar = 0.0) -> Array:
        curvature = measure(objective)
        rate = 2 / (curvature.greatest + noise)
        # A momentum left out depends on the rate in turn. Each round at least halves the gap between the two.
        for _ in range(12 if given.momentum is None else 1):
            beta = self.constants(given._replace(learning_rate=rate, curvature=curvature)).momentum
            assert beta is not None
            overshoot = 1 + 2 * beta if self.nesterov else 1
            rate = 2 / (curvature.greatest * overshoot / (1 + beta) + noise / (1 - beta))
        return rate


class Nesterov(Momentum):
    """Momentum that looks ahead (Nesterov, 1983), in optax's form: φ is the point ahead, with its gradient."""

    nesterov = True


class Adam(_Optax):
    """Kingma and Ba, 2015."""

    rate: ClassVar[float] = 0.1  # Adam steps about this far, and preconditioning puts the answer about 1 away
    eps_root: ClassVar[float] = 1e-36  # too small to change a step, but the root of 0 has no derivative

    def transformation(self, tuning: Tuning) -> Optimizer:
        if not self.chooses_rate or tuning.curvature is None:
            rate: Any = self.schedule or tuning.learning_rate
            return optax().adam(rate, eps_root=self.eps_root)
        # As gradients vanish, Adam becomes momentum at the rate α / ε. That is stable at 10 / L, or 1 / L in batches.
        final_rate = (1 if self.in_batches else 10) / tuning.curvature.greatest
        return optax().adam(self.rate, eps=self.rate / final_rate, eps_root=self.eps_root)

    def constants(self, given: Tuning) -> Tuning:
        return given._replace(learning_rate=jnp.array(self.rate)) if self.chooses_rate else given

    @property
    def default_start(self) -> Start:
        return at_the_mean if self.chooses_rate else at_zero  # its steps are too short to cross a large offset

    @property
    def patience(self) -> int:
        return 500  # it overshoots, and takes hundreds of steps to come back


class LBFGS(_Optax):
    """Limited-memory BFGS (Liu and Nocedal, 1989), with optax's line search."""

    takes = ()

    def transformation(self, tuning: Tuning) -> Optimizer:
        return optax().lbfgs()

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        return given


@dataclass(frozen=True, kw_only=True)
class UsersOptax(_Optax):
    """Any optax transformation."""

    given: Optimizer

    takes = ("batch_size", "average")
    treats_entries_alike = False  # it may add noise to each entry, or average over them

    def transformation(self, tuning: Tuning) -> Optimizer:
        return self.given

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> Any:
        """A schedule-free optimizer is judged at one point and takes its gradients at another, kept here."""
        state = self.given.init(phi)
        return state, None if schedule_free_part(state) is None else phi

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, Any]:
        state, ahead = memory
        phi, state = updated(self.given, objective, point if ahead is None else objective.at(ahead), state)
        if ahead is None:
            return phi, (state, None)
        return optax().contrib.schedule_free_eval_params(schedule_free_part(state), phi), (state, phi)

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        return given

    @property
    def may_warm_up(self) -> bool:
        return True


class ConjugateMemory(NamedTuple):
    """Each target has its own line search. The next cost and gradient come free with it."""

    point: Point
    direction: Array
    squared_norm: Array  # of the gradient before the step
    step_size: Array
    beta: Array


class ConjugateGradients(Method):
    """Hestenes and Stiefel, 1952, at one Hessian product a step."""

    takes = ()
    needs_quadratic = True
    estimates_error = True  # its gradient is a recurrence, which may drift

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        return given

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> ConjugateMemory:
        zero = jnp.zeros_like(phi[0])
        return ConjugateMemory(objective.at(phi), jnp.zeros_like(phi), squared_norm=zero, step_size=zero, beta=zero)

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, ConjugateMemory]:
        gradient = point.gradient
        squared_norm = (gradient**2).sum(axis=0)
        # Restart once a freshly evaluated gradient differs from the carried one by a tenth.
        is_on_course = ((gradient - memory.point.gradient) ** 2).sum(axis=0) <= squared_norm / 100
        beta = jnp.where(is_on_course, squared_norm * reciprocal(memory.squared_norm), 0)
        direction = beta * memory.direction - gradient
        product = objective.hessian_product(point.phi)(direction)
        slope = (gradient * direction).sum(axis=0)
        size = -slope * reciprocal((direction * product).sum(axis=0))
        moved = Point(point.phi + size * direction, point.costs + size * slope / 2, gradient + size * product)
        return moved.phi, ConjugateMemory(moved, direction, squared_norm=squared_norm, step_size=size, beta=beta)

    def evaluate(self, objective: Objective, phi: Array, memory: Any) -> Point:
        return memory.point


METHODS: dict[str, type[Method]] = {
    "gd": GradientDescent,
    "momentum": Momentum,
    "nesterov": Nesterov,
    "cg": ConjugateGradients,
    "adam": Adam,
    "lbfgs": LBFGS,
    "sgd": GradientDescent,  # in batches
    "svrg": GradientDescent,  # in batches whose gradients are corrected
}
