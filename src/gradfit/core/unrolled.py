"""Derivatives of the steps taken. A `while_loop` has no reverse mode, so the same steps are taken again in a scan."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from gradfit.core import loop
from gradfit.core.arrays import Array
from gradfit.core.history import History
from gradfit.core.loop import State
from gradfit.core.result import Result
from gradfit.core.task import Recipe, Task

Carry = TypeVar("Carry")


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
