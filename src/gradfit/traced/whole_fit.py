"""A whole fit of dense arrays, on NumPy or under `jit`, and its derivatives: of the optimum, or of the steps taken."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from gradfit.core import loop
from gradfit.core.cost import Problem, compressed_problem, residual_scale, total_cost
from gradfit.core.history import History
from gradfit.core.loop import State
from gradfit.core.losses import Loss, Pinball
from gradfit.core.objective import Pool, solve_with_hessian
from gradfit.core.penalty import Penalty
from gradfit.core.result import DIVERGED, Result, Status
from gradfit.core.stopping import default_tol, finalise
from gradfit.core.task import ALL_ROWS, Recipe, Settings, Task, for_the_rows
from gradfit.linalg import EPS, Array, epsilon, namespace, with_fallback
from gradfit.linalg.factor import Factor, by_cholesky, by_qr, uncorrected_error
from gradfit.linalg.preconditioner import Preconditioner, precondition, rounding_error
from gradfit.linalg.rank import data_noise, hides_a_column, resolution, true_spread
from gradfit.methods.proximal import face_of, solve_on_face
from gradfit.support.jax_settings import arithmetic

_GROUP_VALUES = 2**18  # of the problems that vmap factors together, so that their copies stay in the cache
Carry = TypeVar("Carry")


class Arrays(NamedTuple):
    """The inputs that an optimum has a derivative in."""

    X: Array  # (m, n)
    y: Array  # (m, k)
    weights: Array | None  # (m, 1)
    penalty: Penalty | None
    validation: "Arrays | None" = None

    def standardized(self) -> "Arrays":
        """With the spreads taken from the rows and not from the factor, so that they have a derivative."""
        xp = namespace(self.X)
        shares = (
            xp.full_like(self.y[:, :1], 1 / len(self.y)) if self.weights is None else self.weights / self.weights.sum()
        )
        mean = self.X[0] + (shares * (self.X - self.X[0])).sum(axis=0)
        variance = (shares * (self.X - mean) ** 2).sum(axis=0)
        varies = true_spread(variance**0.5, mean, resolution(self.X, epsilon(self.X))) > 0
        spread = xp.where(varies, xp.where(varies, variance, 1) ** 0.5, 0)  # the root has no derivative at 0
        return self._replace(penalty=self.penalty and self.penalty.standardized(spread))

    def problem(self, intercept: bool) -> Problem:
        return Problem(
            X=self.X,
            y=self.y,
            ones=float(intercept),
            weights=self.weights,
            total_weight=float(len(self.y)) if self.weights is None else self.weights.sum(),
            penalty=self.penalty or Penalty(),
        )


def solve(
    recipe: Recipe,
    intercept: bool,
    precision: float,
    data: Arrays,
    settings: Settings,
    run: Callable[[Recipe, Task], Result] = loop.run,
) -> tuple[Result, Task]:
    """`precision` is the relative rounding of the dtype that X came in."""
    xp, problem, factor = namespace(data.X), data.problem(intercept), _factor_of(data, precision)
    preconditioner = precondition(factor, problem.penalty.l2, intercept)
    if data.X.dtype == jnp.float32:
        preconditioner = _checked_on_the_rows(preconditioner, factor, data, intercept)
    pool = Pool(problem) if recipe.pace != ALL_ROWS else None
    if not recipe.on_rows:
        problem = compressed_problem(factor, problem.penalty, intercept)
    else:
        preconditioner = for_the_rows(preconditioner, problem, settings.loss)

    task = Task(
        problem, preconditioner, settings, pool, data.validation and _held_out(recipe, data.validation, intercept)
    )
    result = run(recipe, task)
    if result.may_move is not None:
        result = result._replace(face=face_of(factor, problem.penalty, intercept, result.theta, result.may_move))
    result = finalise(result, rounding_error(result.theta, preconditioner.on(result.face)), settings.tol)
    if data.weights is not None:
        result = result._replace(status=Status(xp.where((data.weights < 0).any(), DIVERGED, result.status.code)))
    return result._replace(cost=total_cost(result.theta, data.problem(intercept), settings.loss)), task


def solve_with_derivatives(
    recipe: Recipe, intercept: bool, precision: float, data: Arrays, settings: Settings
) -> Result:
    """The loop is never differentiated. The derivatives are the optimum's, and NaN where that wasn't reached."""
    result, task = _solved_as_a_constant(recipe, intercept, precision, data, settings)
    problem, preconditioner, dtype = data.problem(intercept), task.preconditioner.on(result.face), result.theta.dtype
    tol = jnp.maximum(default_tol(dtype), settings.tol if recipe.stop == "error" else 0)
    is_optimum = (result.error < tol) & ~preconditioner.undetermined.any()
    if isinstance(settings.loss.of, Pinball):  # whose optimum jumps
        theta, is_optimum = result.theta + zero_with_derivative(jnp.full((), jnp.nan, dtype), data), jnp.array(False)
    elif problem.penalty.kinks is None:
        theta = with_implicit_derivative(result.theta, problem, settings.loss, preconditioner, is_optimum)
    else:
        theta = on_its_face(result.theta, problem, settings.loss, _face_solver(recipe, task, result.theta), is_optimum)

    steering = (settings.tuning.learning_rate, settings.tuning.momentum, settings.theta0)
    theta += zero_with_derivative(jnp.where(is_optimum, 0, jnp.nan).astype(dtype), steering)
    history = result.history
    if history is not None:  # the path has no derivative, and must not seem to have one of 0
        unknown = zero_with_derivative(jnp.full((), jnp.nan, dtype), (steering, data))
        history = _plus(history, unknown)
    return _at(theta, result, problem, settings.loss)._replace(history=history)


def solve_unrolled(
    recipe: Recipe, intercept: bool, precision: float, most_steps: int, varies: bool, data: Arrays, settings: Settings
) -> Result:
    """The derivatives are those of the steps taken. Unless the rows may vary, the steps stay on compressed ones."""
    result, task = _solved_as_a_constant(recipe, intercept, precision, data, settings)
    problem, validation = data.problem(intercept), data.validation and data.validation.problem(intercept)
    task = task._replace(settings=settings, pool=task.pool and Pool(problem))
    if varies or recipe.on_rows:
        task = task._replace(problem=problem, validation=validation)
    else:
        task = task._replace(problem=task.problem._replace(penalty=problem.penalty))
    theta, history = replayed(recipe, task, result, most_steps)

    if recipe.precondition != "none" or recipe.needs_curvature(settings.tuning):
        # The factor has no derivative, so steps that depend on it must not seem to have one.
        unknown = zero_with_derivative(jnp.full((), jnp.nan, theta.dtype), data._replace(validation=None))
        theta, history = theta + unknown, history and _plus(history, unknown)
    return _at(theta, result, problem, settings.loss)._replace(history=history)


def _at(theta: Array, result: Result, problem: Problem, loss: Loss) -> Result:
    """With all that follows from θ worked out again, so that it has θ's derivatives."""
    result = result._replace(theta=theta, cost=total_cost(theta, problem, loss))
    return result._replace(scale=residual_scale(theta, problem, loss)) if loss.estimates_scale else result


def _solved_as_a_constant(
    recipe: Recipe, intercept: bool, precision: float, data: Arrays, settings: Settings
) -> tuple[Result, Task]:
    return jax.lax.stop_gradient(solve(recipe, intercept, precision, *jax.lax.stop_gradient((data, settings))))


def _face_solver(recipe: Recipe, task: Task, theta: Array) -> Callable[[Array], Array]:
    objective = task.objective(recipe)
    point, tuning = objective.at(objective.phi(theta)), recipe.method.tune(objective, task.settings.tuning)
    assert objective.given_kinks is not None
    is_free = jnp.concatenate([jnp.ones_like(theta[:1], bool), objective.given_kinks.is_free(theta[1:])])
    coordinates = objective.given.coordinates(recipe.precondition)  # y's unit cancels in H⁻¹

    def solve(gradient: Array) -> Array:
        return coordinates.theta(solve_on_face(objective, point, tuning, is_free, coordinates.gradient(gradient)))

    return solve


def _plus(history: History, zero: Array) -> History:
    return History(history.step, *jax.tree.map(lambda values: values + zero, history[1:]))


def _held_out(recipe: Recipe, data: Arrays, intercept: bool) -> Problem:
    if recipe.on_rows or len(data.y) <= data.X.shape[1]:
        return data.problem(intercept)
    return compressed_problem(_factor_of(data, EPS), Penalty(), intercept)


def _factor_of(data: Arrays, precision: float) -> Factor:
    mean, triangle, rounding = (_factor if namespace(data.X) is not jnp else _factor_in_groups)(*data[:3])
    return Factor(
        features=data.X.shape[1],
        mean=mean,
        triangle=triangle,
        rows=float(len(data.y)),
        rounding=rounding,
        resolution=resolution(data.X, precision) if precision > EPS else EPS,
    )


def _checked_on_the_rows(
    preconditioner: Preconditioner, factor: Factor, data: Arrays, intercept: bool
) -> Preconditioner:
    """If the factor dropped a column that the data sets apart, nothing bounds the error, and the run will stall."""
    xp = namespace(data.X)

    def has_lost_a_column(mean: Array) -> Array:
        weights = xp.ones_like(data.y[:, :1]) if data.weights is None else data.weights / data.weights.max()
        shares, rows = weights / weights.sum(), data.X - mean
        if intercept:  # the mean itself was rounded
            rows = rows - (shares * rows).sum(axis=0)
        noise = data_noise(preconditioner.spread, mean, factor.resolution)
        return hides_a_column(shares**0.5 * rows, preconditioner.root, preconditioner.whitener, noise)

    is_lost = with_fallback(~preconditioner.undetermined.any(), xp.array(False), has_lost_a_column, preconditioner.mean)
    return preconditioner._replace(amplification=xp.where(is_lost, xp.inf, preconditioner.amplification))


def _factor(X: Array, y: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    """The means, the triangle and its rounding: by Cholesky where that keeps enough digits, and otherwise by QR."""
    xp, features = namespace(X), X.shape[1]
    heaviest = 0 if weights is None else weights.argmax()
    # Measured from one of its rows, a constant column is exactly 0, and an offset costs no digits.
    origin = xp.concatenate([X[heaviest], y[heaviest]])
    X, y = X - origin[:features], y - origin[features:]
    root, total = xp.ones_like(y[:, :1]), xp.asarray(len(y), y.dtype)
    if weights is not None:  # only their ratios matter, and tiny ones would make the products underflow
        root, total = (weights / weights.max()) ** 0.5, (weights / weights.max()).sum()
        X, y = root * X, root * y
    offset = xp.concatenate([root[:, 0] @ X, root[:, 0] @ y]) / total

    def exactly(offset: Array) -> tuple[Array, Array]:
        triangle = by_qr((xp.concatenate([X, y], axis=1) - root * offset) / total**0.5, features)
        return triangle, xp.zeros((), X.dtype)

    if len(y) <= features:
        return origin + offset, *exactly(offset)
    products = xp.concatenate([X.T @ X, X.T @ y], axis=1) / total
    quick = by_cholesky(offset, products, xp.vecdot(y.T, y.T) / total, X.dtype)
    is_sound = quick.error <= uncorrected_error(X.dtype)
    return origin + offset, *with_fallback(is_sound, (quick.triangle, quick.rounding), exactly, offset)


_factor_in_groups = jax.custom_batching.custom_vmap(arithmetic()(_factor))


@_factor_in_groups.def_vmap
@arithmetic()
def _in_groups(count: int, is_batched: list[Any], *data: Any) -> tuple[Any, Any]:
    """Under vmap, a few problems at a time, which is three times faster."""

    def member(index: Array) -> Any:
        return _factor(*jax.tree.map(lambda values, many: values[index] if many else values, list(data), is_batched))

    size = max(_GROUP_VALUES // math.prod(data[0].shape[-2:]), 1)
    return jax.lax.map(member, jnp.arange(count), batch_size=size), (True, True, True)


@jax.custom_jvp
def zero_with_derivative(derivative: Array, inputs: Any) -> Array:
    """Zero, with this derivative in every input. Adding it makes a meaningless derivative NaN instead of 0."""
    return jnp.zeros_like(derivative)


@zero_with_derivative.defjvp
@arithmetic()
def _its_derivative(primals: tuple[Array, Any], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    total = sum(tangent.sum() for tangent in jax.tree.leaves(tangents[1]))
    return zero_with_derivative(*primals), primals[0] * total


def on_its_face(theta: Array, problem: Problem, loss: Loss, solve: Callable[[Array], Array], valid: Array) -> Array:
    """θ unchanged, but differentiable: a slope at a kink follows it, and the others keep their gradient at 0."""
    kinks = problem.penalty.kinks
    slopes = theta[1:]
    at_kinks = jnp.where(slopes <= kinks.lower, kinks.lower, jnp.where(slopes >= kinks.upper, kinks.upper, 0))
    held = jnp.concatenate([jnp.zeros_like(theta[:1]), at_kinks])
    moves = jnp.concatenate([jnp.full_like(theta[:1], problem.ones) > 0, kinks.is_free(slopes)])

    def gradient(free: Array) -> Array:
        with arithmetic():
            return jnp.where(moves, jax.grad(total_cost)(jnp.where(moves, free, held), problem, loss), free)

    def on_face(_: Any, gradient: Array) -> Array:
        return jnp.where(valid, jnp.where(moves, solve(jnp.where(moves, gradient, 0)), gradient), jnp.nan)

    return jnp.where(moves, _root(gradient, jnp.where(moves, theta, 0), on_face), held)


def with_implicit_derivative(
    theta: Array, problem: Problem, loss: Loss, preconditioner: Preconditioner, valid: Array
) -> Array:
    """θ unchanged, but differentiable: ∇J(θ) stays 0 as the data move, so H·dθ = −d(∇J)."""
    moves = jnp.ones_like(theta).at[0].set(problem.ones)  # a missing intercept doesn't

    def solve(product: Any, gradient: Array) -> Array:
        if loss.is_quadratic:
            step = preconditioner.newton_step(moves * gradient)
        else:
            step = solve_with_hessian(product, preconditioner.whitened.gradient(moves * gradient), preconditioner)
        return jnp.where(valid, step, jnp.nan)

    def gradient(theta: Array) -> Array:
        with arithmetic():
            return jax.grad(total_cost)(theta, problem, loss)

    return _root(gradient, theta, solve)


def _root(gradient: Callable[[Array], Array], theta: Array, solve: Callable[[Any, Array], Array]) -> Array:
    def tangent_solve(product: Any, tangent: Array) -> Array:
        with arithmetic():
            return jax.lax.custom_linear_solve(product, tangent, solve, symmetric=True)

    return jax.lax.custom_root(gradient, theta, lambda _, theta: theta, tangent_solve)


def replayed(recipe: Recipe, task: Task, result: Result, most_steps: int) -> tuple[Array, History | None]:
    """The θ and the history of a finished run, as differentiable functions of the task."""
    recipe = recipe._replace(pace=recipe.pace.singly())
    objective = task.objective(recipe)

    def evaluated(state: State, step: Array) -> State:
        return state._replace(step=step, point=recipe.method.evaluate(objective, state.point.phi, state.memory))

    def turn(step: Array, state: State) -> State:
        return evaluated(loop.moved(recipe, objective, state, step), step + 1)

    first = evaluated(loop.start(recipe, task)._replace(history=None), jnp.int32(0))
    last_step = result.steps if result.best_step is None else result.best_step
    if result.history is None:
        return objective.theta(_repeated(turn, first, last_step, most_steps).point.phi), None

    # Only φ is kept along the way. The costs come after, for the kept points alone.
    kept = result.history.step
    wanted = jnp.append(jnp.maximum(kept, 0), last_step)
    slots = jnp.sort(wanted)

    def turn_and_keep(step: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state = turn(step, carry[0])
        # A step that isn't wanted lands in the slot of the next one that is, and is overwritten.
        return state, jnp.asarray(carry[1]).at[jnp.searchsorted(slots, step + 1)].set(state.point.phi)

    blank: Array = jnp.broadcast_to(first.point.phi, (len(slots), *first.point.phi.shape))
    found = _repeated(turn_and_keep, (first, blank), result.steps, most_steps)[1]
    phis = found[jnp.searchsorted(slots, wanted)]

    @jax.checkpoint
    def point(phi: Array) -> tuple[Array, Array, Array | None]:
        return objective.theta(phi), objective.cost(objective.costs(phi)), objective.validation_cost(phi)

    def if_used(values: Array) -> Array:
        return jnp.where(kept.reshape(-1, *[1] * (values.ndim - 1)) < 0, jnp.nan, values)

    return objective.theta(phis[-1]), History(kept, *jax.tree.map(if_used, jax.lax.map(point, phis[:-1])))


def _repeated(turn: Callable[[Array, Carry], Carry], carry: Carry, steps: Array, most_steps: int) -> Carry:
    """In about √T groups of √T turns. Reverse mode keeps the start of each group, and of each turn in one group."""
    size = math.isqrt(max(most_steps, 1) - 1) + 1

    @jax.checkpoint
    def one_turn(carry: Carry, step: Array) -> tuple[Carry, None]:
        return jax.lax.cond(step < steps, turn, lambda _, carry: carry, step, carry), None

    @jax.checkpoint
    def one_group(carry: Carry, first: Array) -> tuple[Carry, None]:
        return jax.lax.scan(one_turn, carry, first + jnp.arange(size, dtype=jnp.int32))[0], None

    return jax.lax.scan(one_group, carry, jnp.arange(0, most_steps, size, dtype=jnp.int32))[0]
