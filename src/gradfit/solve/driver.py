"""Running the compiled loop from the host, for one run or for the many of a sweep.

A sweep's task holds a rate for each run along one axis, and a seed along another. All that comes back then begins
with those axes: (seeds, rates, …). If each seed has data of its own, that begins with the axis of seeds too.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.core import loop
from gradfit.core.loop import State
from gradfit.core.objective import Place
from gradfit.core.result import MAX_STEPS, RUNNING, Result
from gradfit.core.task import Recipe, Task
from gradfit.linalg import Array, as_step, namespace
from gradfit.solve import Checkpoint
from gradfit.solve.padding import trimmed, with_longer_pool, with_more_columns
from gradfit.support.output import progress_bar
from gradfit.support.programs import compiled

Report: TypeAlias = Callable[[int, str], None]

_STRETCH_SECONDS = 0.2  # the longest that Ctrl-C should wait
_FIRST_STRETCH_WORK = 2e7  # multiplications: some hundredths of a second
_STEP_OVERHEAD = 2_000  # the multiplications that the smallest step takes as long as
_STRETCH_GROWTH = 8  # the most that one timing may lengthen the next stretch
_PLACED_VALUES = 10_000  # handing a smaller array over with each call is quicker than placing it once
_AXES = ("seeds", "rates")
_TOGETHER_VALUES = 2**24  # residuals held at once by runs that step together on the rows


class Watcher(Protocol):
    """Sees a run between its stretches. A brief run has none."""

    pauses: Sequence[int]  # rising steps, at each of which a stretch must end

    def see(self, result: Result) -> None:
        """Its theta may still be padded. To end the fit, raise."""


WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


class Run(NamedTuple):
    """A result, and what it takes to go on from it."""

    result: Result
    state: State | None = None  # None where θ is all that the method remembers
    place: Place = Place()


def drive(
    recipe: Recipe, task: Task, progress: bool | None, resume: Checkpoint | None = None, others: Sequence[Task] = ()
) -> Run:
    """The result is of NumPy arrays. In a sweep, `others` may hold the data of each seed after the first."""
    features, is_brief, state = len(task.preconditioner.mean), _is_brief(recipe, task), None
    task, *others = (with_more_columns(recipe, in_dtype(each), is_brief) for each in (task, *others))
    place = task.pool.place if task.pool else Place()
    task = with_longer_pool(recipe, stacked([task, *others]) if others else task)
    if is_brief and not resume:  # one call, and so a third of the overhead
        result = run_to_end(recipe, task)
    else:
        watcher = WATCHER.get()
        with progress_bar(progress, "steps", int(task.settings.max_steps)) as report:
            for state, result in stretches(recipe, task, pauses=watcher.pauses if watcher else (), resume=resume):  # noqa: B007
                report(int(np.asarray(result.steps).max()), f"error {np.asarray(result.error).max():.1e}")
                if watcher:
                    watcher.see(result)
    return Run(trimmed(jax.tree.map(np.asarray, result), features), None if is_brief else state, place)


def drive_quietly(recipe: Recipe, task: Task) -> Result:
    return drive(recipe, task, progress=False).result


def stretches(
    recipe: Recipe, task: Task, longest: int = 2**30, pauses: Sequence[int] = (), resume: Checkpoint | None = None
) -> Iterator[tuple[State, Result]]:
    """The state and the result so far, every so often. A compiled loop can't be interrupted, so stretches are short."""
    task = jax.tree.map(lambda values: jax.device_put(values) if np.size(values) > _PLACED_VALUES else values, task)
    if resume:
        state, result = resumed(recipe, task, resume.state)
        yield state, result
    else:
        state = start(recipe, task if recipe.chooses_rate else task._replace(pool=None))  # so it compiles once
        y = task.pool and task.pool.rows.y
        if isinstance(y, jax.Array) and y.committed and len(y.devices()) == 1:
            state = jax.device_put(state, *y.devices())  # as it will be after a stretch, or that would compile again
    work = math.prod(task.problem.X.shape) * state.step.size + _STEP_OVERHEAD
    length = 1.0 if task.pool else max(_FIRST_STRETCH_WORK / work, 1)
    while (np.asarray(state.verdict.status) == RUNNING).any():
        step = max(int(np.asarray(state.step).max()), 0)
        planned = min(step + min(int(length), longest), int(task.settings.max_steps))
        until = min([planned, *pauses[:1]])
        began = time.perf_counter()
        state, result = jax.block_until_ready(advance(recipe, task, state, as_step(until)))
        reached = int(np.asarray(state.step).max())  # a stride may go past `until`
        pauses = [pause for pause in pauses if pause > reached]
        if until == planned:  # the time of a stretch that was cut short says nothing of a whole one
            length = max(length, reached - step)
            length = max(length * min(_STRETCH_SECONDS / (time.perf_counter() - began), _STRETCH_GROWTH), 1)
        yield state, result


def in_dtype(task: Task) -> Task:
    """A factor is worked out in float64, whatever the dtype of the descent."""
    dtype = task.settings.tol.dtype
    if dtype == np.float64:
        return task

    def cast(values: Any) -> Any:
        return np.asarray(values, dtype) if isinstance(values, float) or values.dtype == np.float64 else values

    return jax.tree.map(cast, task)


def _is_brief(recipe: Recipe, task: Task) -> bool:
    """Whitened descent at its own rate lands on a quadratic's optimum at once, and ends within a few steps."""
    is_newton = recipe.precondition == "whiten" and task.settings.loss.is_quadratic and recipe.chooses_rate
    is_plain = recipe.method.traits.is_linear and recipe.method.traits.stays_at_first and not task.pool
    return is_newton and is_plain and bool(task.settings.tol > 0)


run_to_end = compiled(loop.run, static=1)


@partial(compiled, static=1)
def start(recipe: Recipe, task: Task) -> State:
    return _for_each_run(loop.start, recipe, task)


@partial(compiled, static=1)
def advance(recipe: Recipe, task: Task, state: State, until: Array) -> tuple[State, Result]:
    axes = _AXES if _is_sweep(task) and _steps_together(recipe, task) else ()
    return _for_each_run(partial(loop.advance, until=until, axes=axes), recipe, task, state)


@partial(compiled, static=1)
def resumed(recipe: Recipe, task: Task, earlier: State | None) -> tuple[State, Result]:
    """With no earlier state, from `theta0`."""
    objective, state = task.objective(recipe), loop.start(recipe, task)._replace(step=task.settings.first_step)
    if earlier is not None:
        if _layout((earlier.point, earlier.memory)) != _layout((state.point, state.memory)):
            raise ValueError("to resume, give the same columns and the same kind of optimizer as before")
        verdict = earlier.verdict
        if verdict.best and (held_out := objective.validation_cost(verdict.best.phi)) is not None:
            verdict = verdict._replace(best=verdict.best._replace(cost=held_out))  # those rows may be new
        state = state._replace(
            point=state.point._replace(phi=earlier.point.phi), memory=earlier.memory, verdict=verdict
        )
    state = loop.recorded(objective, task.settings, loop.judged(recipe, objective, task.settings, state))
    return state, loop.result(recipe, objective, state)


@partial(compiled, static=1)
def through_pool(recipe: Recipe, task: Task, state: State) -> State:
    """The batches of one of a stream's windows, as part of a step that is a whole epoch."""

    def move(recipe: Recipe, task: Task, state: State) -> State:
        objective = task.objective(recipe)
        moved = loop.moved(recipe, objective, state._replace(history=None), objective.pool.place.step)
        return _where(state.verdict.status == RUNNING, moved, state)

    return _for_each_run(move, recipe, task, state)


@partial(compiled, static=1)
def judge(recipe: Recipe, task: Task, state: State, step: Array) -> tuple[State, Result]:
    """Each run that has come this far, without moving it."""

    def look(recipe: Recipe, task: Task, state: State) -> tuple[State, Result]:
        objective, status = task.objective(recipe), state.verdict.status
        judged = loop.judged(recipe, objective, task.settings, state._replace(step=step, history=None))
        state = loop.recorded(
            objective, task.settings, _where((status == RUNNING) | (status == MAX_STEPS), judged, state)
        )
        return state, loop.result(recipe, objective, state)

    return _for_each_run(look, recipe, task, state)


@partial(compiled, static=1)
def stable_rate(recipe: Recipe, task: Task) -> Array:
    return recipe.stable_rate(task.objective(recipe), task.settings.tuning._replace(learning_rate=None))


def _for_each_run(function: Callable[..., Any], recipe: Recipe, task: Task, *states: State) -> Any:
    if not _is_sweep(task):
        return function(recipe, task, *states)
    settings, tuning = task.settings, task.settings.tuning

    def over(axis: str, each: Callable[..., Any], *values: Any) -> Any:
        if _steps_together(recipe, task):
            return jax.vmap(each, axis_name=axis)(*values)
        return jax.lax.map(lambda one: each(*one), values)

    def of_seed(seed: Array, theta0: Array | None, own_data: Any, *states: State) -> Any:
        def of_rate(rate: Array, *states: State) -> Any:
            own = settings._replace(tuning=tuning._replace(learning_rate=rate), seed=seed, theta0=theta0)
            return function(recipe, _with_data(task, own_data or _data(task))._replace(settings=own), *states)

        return over("rates", of_rate, tuning.learning_rate, *states)

    is_stacked = np.ndim(task.preconditioner.mean) > 1
    return over("seeds", of_seed, settings.seed, settings.theta0, _data(task) if is_stacked else None, *states)


def stacked(tasks: Sequence[Task]) -> Task:
    """The first task, with the data of them all along the axis of seeds."""
    return _with_data(tasks[0], jax.tree.map(lambda *each: namespace(*each).stack(each), *map(_data, tasks)))


def _data(task: Task) -> tuple[Any, ...]:
    return task.problem, task.preconditioner, task.pool and task.pool.rows


def _with_data(task: Task, data: tuple[Any, ...]) -> Task:
    problem, preconditioner, rows = data
    return task._replace(
        problem=problem, preconditioner=preconditioner, pool=task.pool and task.pool._replace(rows=rows)
    )


def _is_sweep(task: Task) -> bool:
    return np.ndim(task.settings.tuning.learning_rate) > 0


def _steps_together(recipe: Recipe, task: Task) -> bool:
    """A compressed step or a batch is too small to run alone. In turn, the rows' residuals are held just once."""
    rates, seeds = task.settings.tuning.learning_rate, task.settings.seed
    assert seeds is not None
    values = len(seeds) * len(rates) * math.prod(task.problem.y.shape[-2:])
    is_small_batched = task.pool is not None and isinstance(task.problem.X, jax.Array) and values < _TOGETHER_VALUES
    return np.ndim(task.problem.ones) > 1 or is_small_batched


def _where(is_new: Array, new: State, old: State) -> State:
    return jax.tree.map(partial(jnp.where, is_new), new, old._replace(history=None))._replace(history=old.history)


def _layout(values: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(values)
    return structure, [np.shape(leaf) for leaf in leaves]
