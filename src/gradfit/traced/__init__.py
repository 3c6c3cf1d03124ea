"""The public functions that work under JAX's transformations: `hypothesis`, `cost` and `descend`."""

import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from gradfit.core.cost import compressed_problem, predictions, total_cost
from gradfit.core.losses import LossFunction, LossName, as_loss
from gradfit.core.methods import LBFGS, DescentName, Optimizer, Schedule
from gradfit.core.penalty import Penalty
from gradfit.core.result import Result
from gradfit.core.task import Recipe, Settings, StopName
from gradfit.data.compressed import Compressed
from gradfit.data.devices import cpu_devices, default_device, is_in_host_memory
from gradfit.data.schema import refuse_unlike_indexes
from gradfit.linalg import Array, Scalar, as_columns, epsilon
from gradfit.linalg.matrices import Matrix
from gradfit.linalg.preconditioner import PreconditionName
from gradfit.methods.batches import CountName, SamplingName
from gradfit.methods.interior import InteriorPoint
from gradfit.methods.proximal import ProximalNewton
from gradfit.options import DIRECT, Options
from gradfit.routes import traced_route
from gradfit.solve import Plan, Theta0, driver
from gradfit.spec import Bounds, PerSlope, as_penalty
from gradfit.support.checks import (
    Seed,
    as_floats,
    check_choice,
    check_shapes,
    is_operator,
    lists_its_options,
    without_a_copy,
)
from gradfit.support.jax_settings import arithmetic
from gradfit.support.programs import compiled
from gradfit.traced.whole_fit import Arrays, solve, solve_unrolled, solve_with_derivatives


@arithmetic()
def hypothesis(theta: ArrayLike, X: ArrayLike | Matrix) -> jax.Array:
    """h(x) = θ₀ + θ₁x₁ + … + θₙxₙ for each row of X.

    Args:
        theta: the intercept, then a slope for each column.
        X: (m,) or (m, n).

    >>> hypothesis([1.0, 2.0], [0.0, 1.0, 2.0]).tolist()
    [1.0, 3.0, 5.0]
    """
    matrix = _as_matrix(X)
    return jnp.asarray(predictions(_as_theta(theta, matrix), matrix))


@arithmetic()
def cost(
    theta: ArrayLike,
    X: ArrayLike | Matrix | Compressed,
    y: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    l2: PerSlope = 0.0,
    loss: LossName | LossFunction = "squared",
    l1: PerSlope = 0.0,
) -> jax.Array:
    """J(θ) = Σ wᵢ·loss(h(xᵢ) − yᵢ) / Σ wᵢ + l1·‖θ₁…θₙ‖₁ + (l2/2)·‖θ₁…θₙ‖², summed over the targets.

    Args:
        theta: the intercept, then a slope for each column; with k targets, (n + 1, k).
        X, y, weights, l2, loss, l1: as for `fit`, but only arrays, or the result of `compress` as X.

    >>> jax.grad(cost)(jnp.zeros(2), [1.0, 2.0], [2.0, 4.0]).tolist()
    [-3.0, -5.0]
    """
    if isinstance(X, Compressed):
        if y is not None or weights is not None or not as_loss(loss).is_quadratic:
            raise ValueError("compressed data holds its own y and weights, and only the squared loss")
        problem = jax.tree.map(as_floats, compressed_problem(X.as_factor(), Penalty(), 1.0))
    else:
        if y is None:
            raise ValueError("y is missing: X alone must be compressed data")
        refuse_unlike_indexes(X=X, y=y, weights=weights)
        matrix, targets = _as_matrix(X), as_columns(as_floats(y))
        shares = None if weights is None else as_columns(as_floats(weights))
        check_shapes(matrix, targets, shares)
        problem = Arrays(matrix, targets, shares, None).problem(intercept=True)
    columns = as_columns(_as_theta(theta, problem.X))
    problem = problem._replace(penalty=as_penalty(len(columns) - 1, l1, l2))
    if columns.shape[1] != problem.y.shape[1]:
        raise ValueError(f"theta has {columns.shape[1]} columns, but y has {problem.y.shape[1]} targets")
    return jnp.asarray(total_cost(columns, problem, as_loss(loss)))


@lists_its_options
@arithmetic()
def descend(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    l1: PerSlope = 0.0,
    l2: PerSlope = 0.0,
    bounds: Bounds | None = None,
    standardize: bool = False,
    loss: LossName | LossFunction = "squared",
    method: DescentName | Optimizer = "auto",
    learning_rate: Schedule | None = None,
    momentum: Schedule | None = None,
    precondition: PreconditionName | None = None,
    batch_size: int | None = None,
    count: CountName = "epochs",
    sampling: SamplingName = "shuffle",
    average: bool | int = False,
    compress: bool = True,
    theta0: Theta0 | None = None,
    seed: Seed = 0,
    validation: tuple[ArrayLike, ...] | None = None,
    stop: StopName = "error",
    tol: Scalar | None = None,
    max_steps: int | Array | None = None,
    history: bool | int = False,
    derivative: Literal["implicit", "unrolled"] = "implicit",
) -> Result:
    """Minimise `cost` by descent, in the dtype of the inputs, under any mix of `jit`, `vmap`, `grad` and `jvp`.

    The values of the data never raise an error, so read `.status`.

    Args:
        X, y: dense arrays, (m,) or (m, n), and (m,) or (m, k).
        derivative: "implicit" gives those of the optimum: ∇J stays 0 as the data move, so H·dθ = −d(∇J). They are NaN
            if the run did not reach a unique optimum. "unrolled" gives those of the steps taken, and needs `max_steps`.
        The others are those of `fit`. Any that is a number, except a size, may be traced.

    >>> slope = lambda l2: descend(jnp.array([-1.0, 1.0]), jnp.array([-2.0, 2.0]), l2=l2).theta[1]
    >>> round(float(jax.grad(slope)(1.0)), 4)
    -0.5
    """
    options = Options.of(locals())
    if method in DIRECT:
        raise ValueError(f"descend runs descent methods; for method={method!r} call fit")
    check_choice("derivative", derivative, ("implicit", "unrolled"))
    X = without_a_copy(X)
    data = _as_arrays(X, y, weights)
    if options.has_ridge or options.has_kinks:
        data = data._replace(penalty=options.penalty(_columns(data)[0]))
        if options.standardize:
            data = jax.tree.map(lambda values: as_columns(jnp.asarray(values)), data).standardized()
    if validation is not None:
        if not isinstance(validation, tuple) or len(validation) not in (2, 3):
            raise ValueError("validation must be (X, y) or (X, y, weights)")
        held_out = _as_arrays(*validation)
        if _columns(held_out) != _columns(data):
            raise ValueError(f"validation: X and y have {_columns(held_out)} columns, not {_columns(data)}")
        data = data._replace(validation=held_out)

    rows, shape = len(data.y), (1 + math.prod(data.X.shape[1:]), math.prod(data.y.shape[1:]))
    (spec, controls), route = options.parts(), traced_route(rows, options, default_device() not in cpu_devices())
    plan = Plan(spec, route, controls)
    recipe, settings = plan.recipe(math.prod(shape)), plan.settings(shape, np.promote_types(data.X.dtype, data.y.dtype))
    precision = epsilon(data.X)
    if isinstance(X, Array) and jnp.issubdtype(X.dtype, jnp.floating):
        precision = max(precision, epsilon(X))
    if derivative == "unrolled":
        _check_unrolled(plan)
        varies = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((X, y, weights, validation)))
        unrolled = partial(_descend_unrolled, recipe, options.intercept, precision, plan.step_limit, varies)
        return unrolled(data, settings)
    # A function of the user's may close over traced values, and steps on the rows are compiled for each shape anyway.
    is_plain = isinstance(options.method, str) and not (settings.tuning.varies or route.on_rows or route.batches)
    solver = _descend_on_host if is_plain and _is_on_host((data, settings)) else _descend_compiled
    return solver(recipe, options.intercept, precision, data, settings)


@partial(compiled, static=3)
@arithmetic()
def _descend_compiled(recipe: Recipe, intercept: bool, precision: float, data: Arrays, settings: Settings) -> Result:
    return solve_with_derivatives(recipe, intercept, precision, _in_dtype(data, settings), settings).squeezed()


@partial(compiled, static=5)
@arithmetic()
def _descend_unrolled(
    recipe: Recipe, intercept: bool, precision: float, most_steps: int, varies: bool, data: Arrays, settings: Settings
) -> Result:
    data = _in_dtype(data, settings)
    return solve_unrolled(recipe, intercept, precision, most_steps, varies, data, settings).squeezed()


def _check_unrolled(plan: Plan) -> None:
    if plan.controls.max_steps is None or isinstance(plan.controls.max_steps, jax.core.Tracer):
        raise ValueError("derivative='unrolled' needs max_steps, as a number that isn't traced")
    if isinstance(plan.route.method, LBFGS | ProximalNewton | InteriorPoint):
        name = plan.route.name.removeprefix("whitened ").removeprefix("scaled ")
        raise ValueError(f"the line search of {name} can't be unrolled; give a learning_rate, or another method")


def _in_dtype(data: Arrays, settings: Settings) -> Arrays:
    return jax.tree.map(lambda values: as_columns(jnp.asarray(values, settings.tol.dtype)), data)


def _as_arrays(X: Any, y: Any, weights: Any = None) -> Arrays:
    if is_operator(X):
        raise ValueError("descend needs a dense X; fit takes other kinds of data")
    refuse_unlike_indexes(X=X, y=y, weights=weights)
    data = Arrays(as_floats(X), as_floats(y), None if weights is None else as_floats(weights), penalty=None)
    check_shapes(data.X, data.y, data.weights)
    if not len(data.y):
        raise ValueError("descend needs at least one row")
    return data


def _columns(data: Arrays) -> tuple[int, int]:
    return math.prod(data.X.shape[1:]), math.prod(data.y.shape[1:])


def _descend_on_host(recipe: Recipe, intercept: bool, precision: float, data: Arrays, settings: Settings) -> Result:
    """With nothing to trace, the same steps run on NumPy. Only the loop is compiled, and `fit` shares it."""
    (device,) = jnp.asarray(data.X).devices()
    data = jax.tree.map(lambda values: as_columns(np.asarray(values, settings.tol.dtype)), data)
    with np.errstate(all="ignore"), jax.default_device(device):
        result, _ = solve(recipe, intercept, precision, data, jax.tree.map(np.asarray, settings), driver.drive_quietly)
        return jax.device_put(result.squeezed())


def _is_on_host(values: object) -> bool:
    """Whether every array is on one CPU device, and no transformation is at work."""
    arrays = [jax.device_put(0), *(leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, jax.Array))]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):  # under `jit`, even the new one is
        return False
    return all(map(is_in_host_memory, arrays[1:]))


def _as_matrix(X: Any) -> Any:
    return X if is_operator(X) else as_columns(as_floats(X))


def _as_theta(theta: ArrayLike, X: Matrix) -> jax.Array:
    values = as_floats(theta)
    if len(X.shape) != 2 or values.ndim not in (1, 2) or len(values) != X.shape[1] + 1:
        raise ValueError(
            f"theta must hold an intercept and a slope per column of X, but the shapes are {values.shape} and {X.shape}"
        )
    return values
