"""The ways to take a step. To add one, write a `Method` and name it in `METHODS`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp

from gradfit.core.curvature import Curvature, Start, at_the_mean, at_zero
from gradfit.core.losses import Function
from gradfit.core.objective import Objective, Point
from gradfit.linalg import Array, next_count, reciprocal

DescentName: TypeAlias = Literal["auto", "gd", "momentum", "nesterov", "cg", "adam", "lbfgs", "sgd", "svrg"]
Schedule: TypeAlias = Callable[[Any], Any]  # the step's number → the learning rate

_ADAM_RATE = 0.1  # Adam steps about this far, and preconditioning puts the answer about 1 away
# A transformation doesn't say which arguments it takes, and some refuse any others. So each list is tried in turn.
_KNOWN_NEEDS = (("value", "grad", "value_fn"), ("value", "obj_fn"), ("grad_fn",))


class Optimizer(Protocol):
    """An optax transformation, such as `optax.adam(0.1)`. Without this, a checker would accept anything."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


class Tuning(NamedTuple):
    """A method's constants. The user gives some, and `Method.tune` fills in those that it needs."""

    learning_rate: Any = None
    schedule: Function | None = None  # in place of that rate
    momentum: Any = None
    first_averaged: Any = None  # the first update that counts in the mean
    curvature: Curvature | None = None  # only where a constant was left out
    stable_rate: Array | None = None  # only where a higher rate is certain to diverge
    epsilon: Any = None  # Adam's
    hessian: Any = None  # of the squared loss, for the proximal methods
    curvature_bound: Any = None


class Traits(NamedTuple):
    """What others may rely on. The defaults are safe for any method."""

    takes: tuple[str, ...] = ("learning_rate", "batch_size", "average")  # the options that apply to it
    needs_quadratic: bool = False
    is_linear: bool = False  # in the gradients, so that the stable rate is exact
    looks_ahead: bool = False  # as Nesterov's momentum does
    stays_at_first: bool = False  # whether a step on the loop's first turn, with no gradient, leaves φ where it is
    is_safeguarded: bool = False  # so that a rising cost is no sign of divergence
    may_hold_back: bool = False  # its first updates, or any of them
    estimates_error: bool = False  # until asked for it exactly, on a point that is evaluated afresh
    treats_entries_alike: bool = True  # so that more columns of zeros change no step
    patience: int = 20  # epochs without a gain before a run at gradfit's own rate has stalled
    start: Start = at_zero  # of such a run
    findings: Callable[[Objective, Any], dict[str, Any]] | None = None  # more fields of the result, from the memory


@dataclass(frozen=True)
class Method:
    """All that the loop knows of an optimizer. It is compiled in, so its numbers travel apart, as a `Tuning`."""

    traits = Traits()

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        """With the constants that were left out."""
        return given

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> Any:
        """The method's memory before its first step."""
        return None

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, Any]:
        """The next φ and the next memory."""
        raise NotImplementedError

    def evaluate(self, objective: Objective, phi: Array, memory: Any) -> Point:
        """The cost and the gradient, which the step may have left in the memory."""
        return objective.at(phi)

    def error(self, objective: Objective, point: Point, memory: Any, tuning: Tuning, exactly: bool) -> Array:
        """The relative error in θ."""
        return objective.error(point.phi, point.gradient, exactly)


class GradientDescent(Method):
    """θ ← θ − α∇J."""

    traits = Traits(is_linear=True, stays_at_first=True)

    def step(self, objective: Objective, point: Point, count: Any, tuning: Tuning) -> tuple[Array, Any]:
        alpha = rate_at(count, tuning, point.phi)
        return point.phi - alpha * point.gradient, tuning.schedule and next_count(count)

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> Any:
        return tuning.schedule and jnp.int32(0)

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        if given.curvature is None:
            return given
        least, greatest = given.curvature
        # 2 / (L + μ) is the best rate, but as μ vanishes it nears the unstable 2 / L. So stop at about 1.9 / L.
        return given._replace(learning_rate=2 / (greatest + jnp.maximum(least, greatest / 20)))


def rate_at(count: Any, tuning: Tuning, phi: Array) -> Array:
    return jnp.asarray(tuning.schedule(count) if tuning.schedule else tuning.learning_rate, phi.dtype)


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

    traits = GradientDescent.traits._replace(takes=("learning_rate", "momentum", "batch_size", "average"))

    def transformation(self, tuning: Tuning) -> Optimizer:
        return optax().sgd(tuning.schedule or tuning.learning_rate, tuning.momentum, self.traits.looks_ahead)

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        if given.curvature is None:
            return given
        rate = 1 / given.curvature.greatest if given.learning_rate is None else given.learning_rate
        slowest = jnp.sqrt(jnp.minimum(given.curvature.least * rate, 1))
        momentum = (1 - slowest) / (1 + slowest) if self.traits.looks_ahead else (1 - slowest) ** 2
        return given._replace(learning_rate=rate, momentum=momentum if given.momentum is None else given.momentum)


class Nesterov(Momentum):
    """Momentum that looks ahead (Nesterov, 1983), in optax's form: φ is the point ahead, with its gradient."""

    traits = Momentum.traits._replace(looks_ahead=True)


class Adam(_Optax):
    """Kingma and Ba, 2015. Its steps are too short to cross a large offset, and it is slow to return from too far."""

    traits = Traits(start=at_the_mean, patience=500)

    def transformation(self, tuning: Tuning) -> Optimizer:
        rate, epsilon = tuning.schedule or tuning.learning_rate, 1e-8 if tuning.epsilon is None else tuning.epsilon
        return optax().adam(rate, eps=epsilon, eps_root=1e-36)  # which changes no step, but √0 has no derivative

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        if given.curvature is None:
            return given
        # As gradients vanish, Adam becomes momentum at the rate α / ε. That is stable at 10 / L, or 1 / L in batches.
        final_rate = (10 if objective.seed is None else 1) / given.curvature.greatest
        return given._replace(learning_rate=jnp.array(_ADAM_RATE), epsilon=_ADAM_RATE / final_rate)


class LBFGS(_Optax):
    """Limited-memory BFGS (Liu and Nocedal, 1989), with optax's line search."""

    traits = Traits(takes=())

    def transformation(self, tuning: Tuning) -> Optimizer:
        return optax().lbfgs()


@dataclass(frozen=True)
class UsersOptax(Method):
    """Any optax transformation. It may add noise to each entry, or average over them."""

    given: Optimizer

    traits = Traits(takes=("batch_size", "average"), may_hold_back=True, treats_entries_alike=False)

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> Any:
        """A schedule-free optimizer is judged at one point and takes its gradients at another, kept here."""
        state = self.given.init(phi)
        return state, schedule_free_part(state) and phi

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, Any]:
        state, ahead = memory
        phi, state = updated(self.given, objective, point if ahead is None else objective.at(ahead), state)
        if ahead is None:
            return phi, (state, None)
        return optax().contrib.schedule_free_eval_params(schedule_free_part(state), phi), (state, phi)


class ConjugateMemory(NamedTuple):
    """Each target has its own line search. The next cost and gradient come free with it."""

    point: Point
    direction: Array
    squared_norm: Array  # of the gradient before the step
    step_size: Array
    beta: Array


class ConjugateGradients(Method):
    """Hestenes and Stiefel, 1952, at one Hessian product a step."""

    traits = Traits(takes=(), needs_quadratic=True, estimates_error=True)  # its gradient is a recurrence, which drifts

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


def optax() -> Any:
    """Imported at its first use, since that takes a tenth of a short script's time."""
    return importlib.import_module("optax")


def schedule_free_part(state: Any) -> Any:
    """None if it has none."""

    def is_one(part: Any) -> bool:
        return isinstance(part, optax().contrib.ScheduleFreeState)

    return next(filter(is_one, jax.tree.leaves(state, is_one)), None)


def updated(transformation: Any, objective: Objective, point: Point, state: Any) -> tuple[Array, Any]:
    def cost(phi: Array) -> Array:
        return objective.costs(phi).sum()

    extras = {
        "value": point.costs.sum(),
        "grad": point.gradient,
        "value_fn": cost,
        "obj_fn": cost,
        "grad_fn": lambda phi, _: objective.at(phi).gradient,
    }
    update, failures = optax().with_extra_args_support(transformation).update, []
    for names in _KNOWN_NEEDS:
        try:
            updates, state = update(point.gradient, state, point.phi, **{name: extras[name] for name in names})
            return jnp.asarray(optax().apply_updates(point.phi, updates)), state
        except (TypeError, ValueError, AttributeError) as failure:
            failures.append(failure)
    raise ValueError(
        "this optax transformation needs more than gradfit gives: theta as one array, the gradient, the cost, and "
        f"functions for both. optax.lookahead, for one, needs two sets of parameters. It said: {failures[0]}"
    ) from failures[0]
