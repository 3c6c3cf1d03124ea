"""Following a route to theta, and judging the result."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.history import History
from gradfit.core.loop import Descent, Task
from gradfit.core.options import DIRECT, Options, Recipe, default_tol
from gradfit.core.status import NAMES
from gradfit.data.compression import FINAL_LOSS
from gradfit.data.rows import Rows
from gradfit.data.sources import Data
from gradfit.data.streams import Stream
from gradfit.solve import driver
from gradfit.solve.refinement import SMALL_VALUES, refine
from gradfit.solve.routes import Route, is_refined, routes


class Solution(NamedTuple):
    theta: np.ndarray  # (n + 1, k)
    cost: float
    steps: int
    status: str
    error: float
    method: str
    route: Route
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
    shape = (len(geometry.mean) + 1, len(geometry.y_scale))
    runs = 1 if rates is None else len(rates)
    recipe = options.recipe(len(problem.y), shape[0] * shape[1] * runs, has_factor)
    settings = options.settings(shape, dtype, options.default_steps(len(problem.y), has_factor))
    if route.survey and route.survey.is_singular and options.precondition is None and recipe.precondition == "scale":
        recipe = recipe._replace(precondition="centre")  # scaling would change which slopes have least norm
    if options.needs_rows or not has_factor:
        is_offset = (abs(geometry.mean) > 100 * geometry.spread).any()
        recipe = recipe._replace(centres=bool(is_offset and has_factor and route.host is None))
    method = _name(options, recipe)
    if rates is not None:
        ends, limits = driver.run(recipe, Task(problem, geometry, settings._replace(learning_rate=rates)), progress)
        for index, limit in enumerate(limits):
            end = jax.tree.map(lambda values, index=index: values[index], ends)
            yield _solution(end, route, method, settings.tol, limit)
    elif has_factor and is_refined(options):
        yield _solution(driver.run_briefly(recipe, Task(problem, geometry, settings)), route, method, settings.tol)
    else:
        end, limit = driver.run(recipe, Task(problem, geometry, settings), progress)
        yield _solution(end, route, method, settings.tol, limit, on_rows=options.needs_rows)


def _solution(
    end: Descent, route: Route, method: str, tol: Any, stable_rate: Any = np.nan, on_rows: bool = False
) -> Solution:
    theta, status, error, whitening = (
        np.array(end.theta),
        NAMES[end.status.code],
        float(end.error),
        route.whitening,
    )
    if whitening is not None and status != "diverged":
        error = max(error, whitening.error(theta, 0 if on_rows else whitening.rounding))
        if status == "converged" and whitening.undetermined.any():
            whitened = whitening.geometry.whitened
            theta = whitened.theta(whitening.geometry.phi(theta, whitened))  # drop what lies in flat directions
    if status == "converged" and not error < tol:
        status = "stalled"
    history = end.history and History(*(values[end.history.step >= 0] for values in end.history))
    return Solution(theta, float(end.cost), int(end.steps), status, error, method, route, history, float(stable_rate))


def _direct(route: Route, options: Options, dtype: Any) -> Solution:
    whitening = route.whitening
    assert whitening is not None
    theta = whitening.geometry.whitened.theta(whitening.optimum)
    error = max(whitening.error(theta, whitening.rounding), float(np.finfo(dtype).eps))
    status = "converged" if error < (options.tol or default_tol(dtype)) else "stalled"
    with np.errstate(over="ignore"):
        cost = float((whitening.residual**2).sum() / 2)
    return Solution(theta, cost, 0, status, error, "normal" if whitening.rounding else "qr", route)


def _refined(solution: Solution, data: Data, options: Options, dtype: Any) -> Solution:
    compressed, whitening = solution.route.compressed, solution.route.whitening
    if compressed is None or whitening is None or solution.status not in ("converged", "stalled"):
        return solution
    tol = float(options.tol or default_tol(dtype))
    parts: Any = None
    if isinstance(data, Rows):
        wants_every_digit = dtype == np.float64 and (data.values <= SMALL_VALUES or solution.error > FINAL_LOSS)
        parts = [data] if wants_every_digit or solution.status == "stalled" else None
    elif isinstance(data, Stream) and data.rereadable and solution.status == "stalled":
        parts = data.in_schema(compressed.schema)  # reading again is dear, so only to meet the tolerance
    if parts is None:
        return solution
    theta, costs, steps, error = refine(
        solution.theta.astype(np.float64), parts, compressed.weight, whitening, float(options.l2)
    )
    steps, cost, error = (
        solution.steps + steps,
        float(costs.sum()),
        max(error, float(np.finfo(dtype).eps) / 2),
    )
    history = solution.history
    if history is not None and steps > solution.steps:
        history = History(
            *(np.append(kept, [new], axis=0) for kept, new in zip(history, (steps, theta, cost), strict=True))
        )
    status = "converged" if error < tol else "stalled"
    return solution._replace(theta=theta, cost=cost, steps=steps, status=status, error=error, history=history)


def _name(options: Options, recipe: Recipe) -> str:
    if not isinstance(recipe.method, str):
        return "optax"
    prefix = {"whiten": "whitened ", "scale": "scaled "}.get(recipe.precondition, "")
    return prefix + recipe.method if options.method == "auto" else recipe.method
