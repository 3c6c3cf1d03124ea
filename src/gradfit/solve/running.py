"""From a prepared problem to its finalised result."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from operator import itemgetter

import jax
import numpy as np

from gradfit.core.error import finalise, rounding_error
from gradfit.core.jax_settings import own_settings
from gradfit.core.result import CONVERGED, Result, Status
from gradfit.core.stopping import default_tol
from gradfit.core.task import Task
from gradfit.data.devices import MOST_HOST_COLUMNS, cpu_device, on_device
from gradfit.options import Options
from gradfit.solve import driver, runs
from gradfit.solve.driver import Run
from gradfit.solve.padding import with_longer_pool, with_more_columns
from gradfit.solve.plan import is_refined
from gradfit.solve.prepare import Grid, Prepared, as_task, loop_preconditioner


def run(prepared: Prepared, options: Options) -> Run:
    if options.is_direct:
        return Run(_solved_directly(prepared, options))
    ended = finalised(descend(prepared, options), prepared, options)
    is_whitened = is_refined(options) and prepared.compressed is not None and not options.has_kinks
    if is_whitened and ended.result.status.name == "diverged":
        return Run(_solved_directly(prepared, options))  # rounding spoilt the whitener, and the error will say so
    return ended


def descend(prepared: Prepared, options: Options, grid: Grid | None = None, others: Sequence[Prepared] = ()) -> Run:
    """In a sweep, `others` may hold the data of each seed after the first."""
    recipe, task = as_task(prepared, options, grid)
    with where_fastest(task):
        ended = driver.drive(
            recipe, task, options.progress, options.resume, [as_task(each, options)[1] for each in others]
        )
    if not prepared.unmeasured:
        return ended
    if not others:
        return ended._replace(result=prepared.unmeasured.settled(ended.result, task.settings.theta0))
    results = [
        each.unmeasured.settled(jax.tree.map(itemgetter(seed), ended.result), task.settings.theta0)
        for seed, each in enumerate([prepared, *others])
        if each.unmeasured
    ]
    return ended._replace(result=jax.tree.map(lambda *each: np.stack(each), *results))


def each_of(together: Run, grid: Grid) -> Iterator[Run]:
    """The runs of a sweep, rate by rate, and for each rate seed by seed."""
    assert together.state is not None
    leaves, structure = jax.tree.flatten(jax.device_get((together.result, together.state._replace(history=None))))
    for rate, seed in np.ndindex(len(grid.rates), len(grid.seeds)):
        result, state = jax.tree.unflatten(structure, [leaf[seed, rate] for leaf in leaves])
        yield Run(result, state, together.place)


def finalised(ended: Run, prepared: Prepared, options: Options) -> Run:
    result = ended.result
    if result.may_move is not None:
        face = prepared.face(options.intercept, result.theta, result.may_move)
        result = result._replace(face=face._replace(rounding=0 * face.rounding) if options.is_pinball else face)
    preconditioner = loop_preconditioner(prepared, options).on(result.face)
    if result.history is not None:
        result = result._replace(history=jax.tree.map(itemgetter(result.history.step >= 0), result.history))
    with np.errstate(all="ignore"):  # theta may have blown up
        result = finalise(result, rounding_error(result.theta, preconditioner), options.tolerance())
    return ended._replace(result=result)


@own_settings()
def stable_rate(prepared: Prepared, options: Options) -> float:
    """Apart from the run, since few runs need it, and with batches it costs a pass over the rows."""
    if prepared.unmeasured:
        measured = prepared.unmeasured.measured
        return np.nan if measured is None else stable_rate(measured, options)
    recipe, task = as_task(prepared, replace(options, resume=None))
    with where_fastest(task):
        return float(
            runs.stable_rate(
                recipe, with_longer_pool(recipe, with_more_columns(recipe, driver.in_dtype(task), is_brief=False))
            )
        )


def where_fastest(task: Task) -> AbstractContextManager[None]:
    """A GPU waits for the host at each turn of a loop, so small compressed steps are far quicker on the CPU."""
    is_compressed = np.ndim(task.problem.ones) > 0 and task.pool is None
    return on_device(cpu_device() if is_compressed and task.problem.X.shape[1] <= MOST_HOST_COLUMNS else None)


def _solved_directly(prepared: Prepared, options: Options) -> Result:
    """The factor's own optimum, with no descent."""
    preconditioner = prepared.preconditioner
    assert preconditioner.optimum is not None
    tol = options.tol or default_tol(options.float_type)  # tol=0 asks for every step, and there are none
    with np.errstate(all="ignore"):
        theta = preconditioner.whitened.theta(preconditioner.optimum)
        result = Result(
            theta=theta.astype(options.float_type),
            cost=(preconditioner.unexplained**2).sum() / 2,
            steps=np.array(0),
            status=Status(np.array(CONVERGED)),
            error=np.array(np.finfo(options.float_type).eps),
            history=None,
        )
        return finalise(result, rounding_error(theta, preconditioner), tol)
