"""The ways to take a step. To add one, write a `Method` and name it in `METHODS`."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp

from gradfit.core.curvature import Curvature, Start, at_the_mean, at_zero
from gradfit.core.objective import Objective, Point
from gradfit.linalg import Array, Scalar, namespace, next_count, reciprocal

DescentName: TypeAlias = Literal["auto", "gd", "momentum", "nesterov", "cg", "adam", "lbfgs", "sgd", "svrg"]
Schedule: TypeAlias = Scalar | Sequence[float] | Callable[[Any], Any]  # a number, or one for each update

_ADAM_RATE = 0.1  # Adam steps about this far, and preconditioning puts the answer about 1 away
# A transformation doesn't say which arguments it takes, and some refuse any others. So each list is tried in turn.
_KNOWN_NEEDS = (("value", "grad", "value_fn"), ("value", "obj_fn"), ("grad_fn",))


class Transformation(Protocol):
    """An optax transformation, such as `optax.adam(0.1)`. Without this, a checker would accept anything."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


Optimizer: TypeAlias = Transformation | Callable[[Any], Transformation]  # or a function of the rate, such as optax.adam


class Tuning(NamedTuple):
    """A method's constants. The user gives some, and `Method.tune` fills in those that it needs."""

    learning_rate: Any = None  # this and the momentum may each be a function of the count of updates
    momentum: Any = None
    first_averaged: Any = None  # the first update that counts in the mean
    curvature: Curvature | None = None  # only where a constant was left out
    stable_rate: Array | None = None  # only where a higher rate is certain to diverge
    epsilon: Any = None  # Adam's
    hessian: Any = None  # of the squared loss, for the proximal methods
    curvature_bound: Any = None

    @property
    def varies(self) -> bool:
        return callable(self.learning_rate) or callable(self.momentum)

    def at(self, count: Any, like: Array) -> "Tuning":
        """With the numbers for this update in place of any schedule."""
        rate, momentum = (jnp.asarray(each(count), like.dtype) if callable(each) else each for each in self[:2])
        return self._replace(learning_rate=rate, momentum=momentum)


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
        alpha = tuning.at(count, point.phi).learning_rate
        return point.phi - alpha * point.gradient, next_count(count)

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> Any:
        return jnp.int32(0) if tuning.varies else None

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        if given.curvature is None:
            return given
        least, greatest = given.curvature
        # 2 / (L + μ) is the best rate, but as μ vanishes it nears the unstable 2 / L. So stop at about 1.9 / L.
        return given._replace(learning_rate=2 / (greatest + jnp.maximum(least, greatest / 20)))


class _Optax(Method):
    """A schedule-free optimizer is judged at one point and takes its gradients at another, which the memory keeps."""

    def transformation(self, tuning: Tuning) -> Any:
        """Built for each update while tracing, so that a new rate doesn't recompile."""
        raise NotImplementedError

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> Any:
        state = self.transformation(tuning.at(jnp.int32(0), phi)).init(phi)
        return state, schedule_free_part(state) and phi, jnp.int32(0) if tuning.varies else None

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, Any]:
        state, ahead, count = memory
        transformation = self.transformation(tuning.at(count, point.phi))
        phi, state = updated(transformation, objective, point if ahead is None else objective.at(ahead), state)
        if ahead is not None:
            phi, ahead = optax().contrib.schedule_free_eval_params(schedule_free_part(state), phi), phi
        return phi, (state, ahead, next_count(count))


class Momentum(_Optax):
    """The heavy ball (Polyak, 1964). Left out, the rate is 1 / L, and the momentum damps μ's direction critically."""

    traits = GradientDescent.traits._replace(takes=("learning_rate", "momentum", "batch_size", "average"))

    def transformation(self, tuning: Tuning) -> Any:
        return optax().sgd(tuning.learning_rate, tuning.momentum, self.traits.looks_ahead)

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        if given.curvature is None:
            return given
        least, greatest = given.curvature
        rate = 1 / greatest if given.learning_rate is None else given.learning_rate
        slowest = jnp.sqrt(jnp.minimum(least * (1 / greatest if callable(rate) else rate), 1))
        momentum = (1 - slowest) / (1 + slowest) if self.traits.looks_ahead else (1 - slowest) ** 2
        return given._replace(learning_rate=rate, momentum=momentum if given.momentum is None else given.momentum)


class Nesterov(Momentum):
    """Momentum that looks ahead (Nesterov, 1983), in optax's form: φ is the point ahead, with its gradient."""

    traits = Momentum.traits._replace(looks_ahead=True)


class Adam(_Optax):
    """Kingma and Ba, 2015. Its steps are too short to cross a large offset, and it is slow to return from too far."""

    traits = Traits(start=at_the_mean, patience=500)

    def transformation(self, tuning: Tuning) -> Any:
        rate, epsilon = tuning.learning_rate, 1e-8 if tuning.epsilon is None else tuning.epsilon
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

    def transformation(self, tuning: Tuning) -> Any:
        return optax().lbfgs()


@dataclass(frozen=True)
class UsersOptax(_Optax):
    """Any optax transformation. It may add noise to each entry, or average over them."""

    given: Optimizer
    traits = Traits(may_hold_back=True, treats_entries_alike=False)

    def transformation(self, tuning: Tuning) -> Any:
        return self.given(tuning.learning_rate) if callable(self.given) else self.given


class ConjugateMemory(NamedTuple):
    """Each target has its own line search. The next cost and gradient come free with it."""

    point: Point
    direction: Array
    squared_norm: Array  # of the gradient before the step
    step_size: Array
    beta: Array

    @classmethod
    def at(cls, start: Point) -> "ConjugateMemory":
        zero = namespace(start.phi).zeros_like(start.phi)
        return cls(start, direction=zero, squared_norm=zero[0], step_size=zero[0], beta=zero[0])


def conjugate_step(
    point: Point, memory: ConjugateMemory, hessian_product: Callable[[Array], Array], preconditioned: Array
) -> ConjugateMemory:
    """On NumPy or JAX. `preconditioned` is the gradient, or that times an estimate of H⁻¹."""
    gradient = point.gradient
    squared_norm = (gradient * preconditioned).sum(axis=0)
    # Restart once a freshly evaluated gradient differs from the carried one by a tenth.
    is_on_course = ((gradient - memory.point.gradient) ** 2).sum(axis=0) <= squared_norm / 100
    beta = namespace(gradient).where(is_on_course, squared_norm * reciprocal(memory.squared_norm), 0)
    direction = beta * memory.direction - preconditioned
    product = hessian_product(direction)
    slope = (gradient * direction).sum(axis=0)
    size = -slope * reciprocal((direction * product).sum(axis=0))
    moved = Point(point.phi + size * direction, point.costs + size * slope / 2, gradient + size * product)
    return ConjugateMemory(moved, direction, squared_norm=squared_norm, step_size=size, beta=beta)


class ConjugateGradients(Method):
    """Hestenes and Stiefel, 1952, at one Hessian product a step."""

    traits = Traits(takes=(), needs_quadratic=True, estimates_error=True)  # its gradient is a recurrence, which drifts

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> ConjugateMemory:
        return ConjugateMemory.at(objective.at(phi))

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, ConjugateMemory]:
        memory = conjugate_step(point, memory, objective.hessian_product(point.phi), point.gradient)
        return memory.point.phi, memory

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
