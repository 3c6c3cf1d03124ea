"""Running the compiled loop from the host."""

import math
import time
from collections.abc import Iterator

import jax
import numpy as np

from gradfit.core import status
from gradfit.core.loop import Descent, State, Task, compiled
from gradfit.core.options import Recipe
from gradfit.progress import progress_bar

_STRETCH_SECONDS = 0.2


def run(recipe: Recipe, task: Task, progress: bool | None) -> tuple[Descent, np.ndarray]:
    """The end of the run as NumPy arrays, and the largest stable learning rate."""
    task = jax.device_put(task)
    with progress_bar(progress, "steps", int(task.settings.max_steps)) as report:
        for state in stretches(recipe, task):
            report(int(np.max(np.asarray(state.step))), f"error {np.max(np.asarray(state.error)):.1e}")
    return jax.tree.map(np.asarray, (compiled("result", recipe, task, state), state.stable_rate))


def run_briefly(recipe: Recipe, task: Task) -> Descent:
    """For a run that is sure to take only a few steps: one call, and so a third of the overhead."""
    return jax.tree.map(np.asarray, compiled("run", recipe, task))


def stretches(recipe: Recipe, task: Task, longest: int = 2**30) -> Iterator[State]:
    """The state every so often. A compiled loop can't be interrupted, so each stretch is kept short."""
    state = compiled("start", recipe, task)
    work = (math.prod(task.problem.X.shape) + 10_000) * state.step.size
    length, until = 1.0 if recipe.batch_size else max(2e7 / work, 1), 0
    yield state
    while (np.asarray(state.status) == status.RUNNING).any():
        until = min(until + min(int(length), longest), int(task.settings.max_steps))
        began = time.perf_counter()
        state = compiled("advance", recipe, task, state, np.full(state.step.shape, until, np.int32))
        state.status.block_until_ready()
        length = max(length * min(_STRETCH_SECONDS / (time.perf_counter() - began), 8), 1)
        yield state
