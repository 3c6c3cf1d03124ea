"""Running the compiled loop from the host."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from gradfit.core.arrays import as_step
from gradfit.core.checkpoint import Checkpoint
from gradfit.core.loop import State
from gradfit.core.objective import Place
from gradfit.core.result import RUNNING, Result
from gradfit.core.task import Recipe, Task
from gradfit.progress import progress_bar
from gradfit.solve import runs
from gradfit.solve.padding import trimmed, with_longer_pool, with_more_columns

Report: TypeAlias = Callable[[int, str], None]

_STRETCH_SECONDS = 0.2  # the longest that Ctrl-C should wait
_FIRST_STRETCH_WORK = 2e7  # multiplications: some hundredths of a second
_STEP_OVERHEAD = 2_000  # the multiplications that the smallest step takes as long as
_STRETCH_GROWTH = 8  # the most that one timing may lengthen the next stretch
_PLACED_VALUES = 10_000  # handing a smaller array over with each call is quicker than placing it once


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
    task = with_longer_pool(recipe, runs.stacked([task, *others]) if others else task)
    if is_brief and not resume:  # one call, and so a third of the overhead
        result = runs.whole(recipe, task)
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
        state, result = runs.resume(recipe, task, resume.state)
        yield state, result
    else:
        state = runs.start(recipe, task if recipe.chooses_rate else task._replace(pool=None))  # so it compiles once
    work = math.prod(task.problem.X.shape) * state.step.size + _STEP_OVERHEAD
    length = 1.0 if task.pool else max(_FIRST_STRETCH_WORK / work, 1)
    while (np.asarray(state.verdict.status) == RUNNING).any():
        step = max(int(np.asarray(state.step).max()), 0)
        planned = min(step + min(int(length), longest), int(task.settings.max_steps))
        until = min([planned, *pauses[:1]])
        began = time.perf_counter()
        state, result = jax.block_until_ready(runs.advance(recipe, task, state, as_step(until)))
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
