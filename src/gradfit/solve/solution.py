"""Following a route to theta, and judging the result."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.history import History
from gradfit.core.loop import Descent, Task
from gradfit.core.options import DIRECT, Options, Recipe, Settings, default_tol
from gradfit.core.status import NAMES
from gradfit.data.compression import FINAL_LOSS
from gradfit.data.rows import Rows
from gradfit.data.sources import Data
from gradfit.data.streams import Stream
from gradfit.solve import driver
from gradfit.solve.refinement import refine
from gradfit.solve.routes import Route, is_refined, routes


class Solution(NamedTuple):
    theta: np.ndarray  # (n + 1, k)
    cost: float
    steps: int
    status: str
    error: float
    method: str
    route: Route
    is_least_norm: bool
    history: History | None = None
    stable_rate: float = np.nan


def solve(data: Data, options: Options, dtype: Any, progress: bool | None) -> Solution:
    for route in routes(data, options, dtype, progress):
        if options.method in DIRECT:
            return _direct(route, options, dtype)
        (solution,) = descents(route, options, dtype, progress)
        if not is_refined(options):
            break
        solution = _refined(solution, data, options, dtype)
        if solution.status == "converged" or (solution.status == "max_steps" and options.max_steps is not None):
            break
    return solution


def descents(
    route: Route, options: Options, dtype: Any, progress: bool | None, rates: Any = None
) -> Iterator[Solution]:
    """Run the loop: once, or once for each of `rates`."""
    problem, geometry, has_factor = route.problem, route.geometry, route.whitening is not None
    if not options.is_squared:
        geometry = geometry.resistant(problem.y, problem.weights)
    shape = (len(geometry.mean) + 1, len(geometry.y_scale))
    recipe = _recipe(route, options, shape[0] * shape[1] * (1 if rates is None else len(rates)))
    settings = options.settings(shape, dtype, options.default_steps(len(problem.y), has_factor))
    if recipe.precondition == "centre" and options.is_automatic:  # a start's flat part would stay for good
        settings = settings._replace(theta0=None, start_seed=None)
    task = Task(problem, geometry, settings if rates is None else settings._replace(learning_rate=rates))
    if has_factor and is_refined(options):
        end, limit = driver.run_briefly(recipe, task), np.array(np.nan)
    else:
        end, limit = driver.run(recipe, task, progress)
    ends = [end] if rates is None else [jax.tree.map(itemgetter(index), end) for index in range(len(rates))]
    for end, stable_rate in zip(ends, limit.ravel(), strict=True):
        yield _solution(end, route, options, recipe, settings, float(stable_rate))


def _recipe(route: Route, options: Options, parameters: int) -> Recipe:
    geometry, has_factor = route.geometry, route.whitening is not None
    recipe = options.recipe(len(route.problem.y), parameters, has_factor)
    if options.needs_rows or not has_factor:  # centring copies these rows, so it must be worth it
        is_offset = (abs(geometry.mean) > 100 * geometry.spread).any()
        recipe = recipe._replace(centres=bool(is_offset and has_factor and route.host is None))
    if route.survey and route.survey.is_singular and options.precondition is None and recipe.precondition == "scale":
        recipe = recipe._replace(precondition="centre")  # scaling would change which slopes have least norm
    return recipe._replace(may_be_flat=geometry.root is not None and len(geometry.root) < len(geometry.mean))


def _solution(
    end: Descent, route: Route, options: Options, recipe: Recipe, settings: Settings, stable_rate: float
) -> Solution:
    theta, status, error, whitening = np.array(end.theta), NAMES[end.status.code], float(end.error), route.whitening
    if whitening is not None and status == "converged" and recipe.may_be_flat:
        theta = whitening.geometry.least_norm(theta)
    if whitening is not None and status != "diverged" and options.is_squared:
        error = max(error, whitening.error(theta, 0 if options.needs_rows else whitening.rounding))
    if status == "converged" and not error < settings.tol:
        status = "stalled"
    is_least_norm = status == "converged"
    if route.survey is not None:  # with nothing to project on, the path itself must avoid the flat directions
        is_least_norm &= settings.theta0 is None and settings.start_seed is None
        is_least_norm &= recipe.precondition == ("centre" if route.survey.is_singular else "scale")
        is_least_norm &= isinstance(recipe.method, str) and recipe.method != "adam"
    history = end.history and History(*(values[end.history.step >= 0] for values in end.history))
    method, cost, steps = _name(options, recipe), float(end.cost), int(end.steps)
    return Solution(theta, cost, steps, status, error, method, route, is_least_norm, history, stable_rate)


def _direct(route: Route, options: Options, dtype: Any) -> Solution:
    whitening = route.whitening
    assert whitening is not None
    theta = whitening.geometry.whitened.theta(whitening.optimum)
    error = max(whitening.error(theta, whitening.rounding), float(np.finfo(dtype).eps))
    status = "converged" if error < (options.tol or default_tol(dtype)) else "stalled"
    with np.errstate(over="ignore"):
        cost = float((whitening.residual**2).sum() / 2)
    return Solution(theta, cost, 0, status, error, "normal" if whitening.rounding else "qr", route, True)


def _refined(solution: Solution, data: Data, options: Options, dtype: Any) -> Solution:
    compressed, whitening = solution.route.compressed, solution.route.whitening
    if compressed is None or whitening is None or solution.status not in ("converged", "stalled"):
        return solution
    tol = float(options.tol or default_tol(dtype))
    parts: Any = None
    if isinstance(data, Rows):
        wants_every_digit = dtype == np.float64 and (data.is_small or solution.error > FINAL_LOSS)
        parts = [data] if wants_every_digit or solution.status == "stalled" else None
    elif isinstance(data, Stream) and data.rereadable and solution.status == "stalled":
        parts = data.in_schema(compressed.schema)  # reading again is dear, so only to meet the tolerance
    if parts is None:
        return solution
    theta, costs, steps, error = refine(
        solution.theta.astype(np.float64), parts, compressed.weight, whitening, float(options.l2)
    )
    steps, cost, error = (solution.steps + steps, float(costs.sum()), max(error, float(np.finfo(dtype).eps) / 2))
    history = solution.history
    if history is not None and steps > solution.steps:
        history = History(
            *(np.append(kept, [new], axis=0) for kept, new in zip(history, (steps, theta, cost), strict=True))
        )
    status = "converged" if error < tol else "stalled"
    return solution._replace(
        theta=theta, cost=cost, steps=steps, status=status, error=error, is_least_norm=True, history=history
    )


def _name(options: Options, recipe: Recipe) -> str:
    if not isinstance(recipe.method, str):
        return "optax"
    prefix = {"whiten": "whitened ", "scale": "scaled "}.get(recipe.precondition, "")
    return prefix + recipe.method if options.method == "auto" else recipe.method
