"""Trying routes in turn, and the usual solver: prepare the data, run the compiled loop, and refine."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.loop import State
from gradfit.core.objective import Place
from gradfit.core.result import CONVERGED, Result, Status
from gradfit.core.stopping import default_tol, finalise
from gradfit.core.task import Task
from gradfit.data.devices import MOST_HOST_COLUMNS, cpu_device, on_device
from gradfit.data.source import Source
from gradfit.linalg import as_step
from gradfit.linalg.preconditioner import rounding_error
from gradfit.solve import Controls, Plan, Route, driver
from gradfit.solve.driver import Run
from gradfit.solve.padding import with_longer_pool, with_more_columns
from gradfit.solve.prepare import Grid, Prepared, as_task, prepare, too_collinear
from gradfit.solve.refinement import refine
from gradfit.spec import Spec
from gradfit.support.jax_settings import own_settings


class Solution(NamedTuple):
    source: Source
    plan: Plan
    prepared: Prepared
    result: Result
    state: State | None = None  # to go on from; None where θ is all that the method remembers
    place: Place = Place()
    columns: Any = None  # of a working set. The rest then concerns only those, and every other slope is 0.


def solved(source: Source, spec: Spec, routes: Iterable[Route], controls: Controls) -> Solution:
    found: Solution | None = None
    for route in routes:
        if found is None or route.is_retry:
            found = route.solver(source, Plan(spec, route, controls)) or found
        status = found and found.result.status.name
        if status == "converged" or (status == "max_steps" and controls.max_steps is not None):
            break
    if found is None:
        raise too_collinear(source.shape.features)
    return found


def in_the_loop(source: Source, plan: Plan, descended: Result | None = None) -> Solution | None:
    """A path has run the loop already, and gives that result."""
    if (prepared := prepare(source, plan)) is None:
        return None
    if plan.route.is_direct:
        return Solution(source, plan, prepared, _factors_own(prepared, plan.controls))
    result, state, place = Run(descended) if descended else descend(prepared, plan)
    result = finalised(result, prepared, plan)
    if plan.route.refines:
        if result.status.name == "diverged" and not plan.spec.has_kinks:
            result = _factors_own(prepared, plan.controls)  # rounding spoilt the whitener, and the error will say so
        result = refine(result, prepared, source, plan)
    return Solution(source, plan, prepared, result, None if plan.route.is_retry else state, place)


def descend(prepared: Prepared, plan: Plan, grid: Grid | None = None, others: Sequence[Prepared] = ()) -> Run:
    """In a sweep, `others` may hold the data of each seed after the first."""
    recipe, task = as_task(prepared, plan, grid)
    with where_fastest(task):
        tasks = [as_task(each, plan)[1] for each in others]
        ended = driver.drive(recipe, task, plan.controls.progress, plan.controls.resume, tasks)
    results = [
        each.unmeasured.settled(jax.tree.map(itemgetter(seed if others else ...), ended.result), task.settings.theta0)
        for seed, each in enumerate([prepared, *others])
        if each.unmeasured
    ]
    if not results:
        return ended
    return ended._replace(result=jax.tree.map(lambda *each: np.stack(each), *results) if others else results[0])


def finalised(result: Result, prepared: Prepared, plan: Plan) -> Result:
    if result.may_move is not None:
        face = prepared.face(plan.spec.intercept, result.theta, result.may_move)
        result = result._replace(face=face._replace(rounding=0 * face.rounding) if plan.spec.is_pinball else face)
    if result.history is not None:
        result = result._replace(history=jax.tree.map(itemgetter(result.history.step >= 0), result.history))
    with np.errstate(all="ignore"):  # theta may have blown up
        floor = rounding_error(result.theta, prepared.for_the_loop(plan).on(result.face))
        return finalise(result, floor, plan.controls.tolerance())


@own_settings()
def stable_rate(prepared: Prepared, plan: Plan) -> float:
    """Apart from the run, since few runs need it, and with batches it costs a pass over the rows."""
    if prepared.unmeasured:
        return stable_rate(prepared.unmeasured.measured, plan) if prepared.unmeasured.measured else np.nan
    recipe, task = as_task(prepared, plan, place=Place())
    with where_fastest(task):
        task = with_longer_pool(recipe, with_more_columns(recipe, driver.in_dtype(task), is_brief=False))
        return float(driver.stable_rate(recipe, task))


def where_fastest(task: Task) -> AbstractContextManager[None]:
    """A GPU waits for the host at each turn of a loop, so small compressed steps are far quicker on the CPU."""
    is_compressed = np.ndim(task.problem.ones) > 0 and task.pool is None
    return on_device(cpu_device() if is_compressed and task.problem.X.shape[1] <= MOST_HOST_COLUMNS else None)


@np.errstate(all="ignore")
def _factors_own(prepared: Prepared, controls: Controls) -> Result:
    """The optimum, with no descent."""
    found, dtype = prepared.preconditioner, controls.float_type
    theta, cost = found.whitened.theta(found.optimum), (found.unexplained**2).sum() / 2
    result = Result(theta.astype(dtype), cost, as_step(0), Status(np.array(CONVERGED)), np.finfo(dtype).eps, None)
    return finalise(result, rounding_error(theta, found), controls.tol or default_tol(dtype))  # tol=0 asks for steps
