"""The descent: one `lax.while_loop` that steps, evaluates and judges. It names no method."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradfit.core import history, stopping
from gradfit.core.history import History
from gradfit.core.methods import Tuning
from gradfit.core.objective import Objective, Point
from gradfit.core.result import DIVERGED, RUNNING, Result, Status
from gradfit.core.stopping import Verdict
from gradfit.core.task import ALL_ROWS, Recipe, Settings, Task
from gradfit.linalg import Array


class State(NamedTuple):
    step: Array
    point: Point
    memory: Any  # the method's own
    tuning: Tuning
    verdict: Verdict
    history: History | None


def run(recipe: Recipe, task: Task) -> Result:
    return advance(recipe, task, start(recipe, task), task.settings.max_steps)[1]


def start(recipe: Recipe, task: Task) -> State:
    """The state at step -1. The loop's first turn only judges the start, so that the judging is compiled once."""
    objective, theta0 = task.objective(recipe), task.settings.theta0
    if theta0 is None:
        phi = recipe.start(objective)
    else:  # without an intercept, θ₀ stays 0
        phi = objective.phi(jnp.asarray(theta0).at[0].multiply(jnp.max(task.problem.ones)))
    phi = objective.feasible(phi)
    tuning, points = recipe.tune(objective, task.settings.tuning), recipe.history_points
    point = Point(phi, costs=jnp.full_like(phi[0], jnp.inf), gradient=jnp.zeros_like(phi))
    return State(
        step=jnp.int32(-1),
        point=point,
        memory=recipe.pace.with_own_memory(recipe.method.init(objective, phi, tuning), point),
        tuning=tuning,
        verdict=stopping.before_the_start(phi, recipe.stop),
        history=history.empty(points, objective.theta(phi), task.validation is not None) if points else None,
    )


def advance(recipe: Recipe, task: Task, state: State, until: Array, axes: tuple[str, ...] = ()) -> tuple[State, Result]:
    """Step until the run ends or passes step `until`.

    `axes` name the vmap axes of runs that step together. Left to itself, vmap would copy every history at every step,
    and draw the same batch for each run.
    """
    objective, settings = task.objective(recipe), task.settings

    def goes_on(state: State) -> Array:
        return (state.verdict.status == RUNNING) & (state.step < until)

    def any_goes_on(state: State) -> Array:
        return jax.lax.psum(jnp.int32(goes_on(state)), axes) > 0

    def turn(state: State) -> State:
        path, state = state.history, state._replace(history=None)
        step = jax.lax.pmax(state.step, axes) if axes else state.step
        stride = _stride(recipe, objective, settings, step)
        after = judged(recipe, objective, settings, _turned(recipe, objective, state, step, stride))
        if axes:
            after = jax.tree.map(partial(jnp.where, goes_on(state)), after, state)
        return recorded(objective, settings, after._replace(history=path))

    state = jax.lax.while_loop(any_goes_on if axes else goes_on, turn, state)
    return state, result(recipe, objective, state)


def moved(recipe: Recipe, objective: Objective, state: State, step: Array, stride: Array | int = 1) -> State:
    """After these steps. The cost and the gradient are still the old ones."""
    phi, memory = recipe.pace.steps(recipe.method, objective, state, step, stride)
    return state._replace(point=state.point._replace(phi=phi), memory=memory)


def judged(recipe: Recipe, objective: Objective, settings: Settings, state: State) -> State:
    point = recipe.method.evaluate(objective, state.point.phi, state.memory)
    point, verdict = stopping.judge(
        recipe, objective, settings, state.tuning, state.memory, state.step, point, state.point, state.verdict
    )
    return state._replace(point=point, verdict=verdict)


def recorded(objective: Objective, settings: Settings, state: State) -> State:
    if state.history is None:
        return state
    phi, first = state.point.phi, settings.first_step
    point = History(state.step, objective.theta(phi), objective.cost(state.point.costs), objective.validation_cost(phi))
    return state._replace(history=history.record(state.history, point, state.step - first, settings.max_steps - first))


def result(recipe: Recipe, objective: Objective, state: State) -> Result:
    point, error, best = state.point, state.verdict.error, state.verdict.best
    if best is not None:
        point = objective.at(jnp.where(state.verdict.status == DIVERGED, point.phi, best.phi))
        error = recipe.method.error(objective, point, state.memory, state.tuning, exactly=True)
    rate, momentum = (None if callable(each) else each for each in state.tuning[:2])
    return Result(
        theta=objective.theta(point.phi),
        cost=objective.cost(point.costs),
        steps=state.step,
        status=Status(state.verdict.status),
        error=error,
        history=state.history,
        learning_rate=rate,
        momentum=momentum,
        best_step=None if best is None else best.step,
        scale=objective.scale(point.phi),
        may_move=objective.may_move(point),
        **(findings(objective, state.memory) if (findings := recipe.method.traits.findings) else {}),
    )


def _stride(recipe: Recipe, objective: Objective, settings: Settings, step: Array) -> Array | int:
    """How many steps to take before the run is judged again."""
    stride = recipe.pace.stride(objective, step)
    if isinstance(stride, int):
        return stride
    if recipe.history_points:
        first = settings.first_step
        stride = jnp.minimum(stride, history.gap(recipe.history_points, step - first, settings.max_steps - first))
    return jnp.where(step < 0, 1, jnp.minimum(stride, settings.max_steps - step))


def _turned(recipe: Recipe, objective: Objective, state: State, step: Array, stride: Array | int) -> State:
    if recipe.method.traits.stays_at_first and recipe.pace == ALL_ROWS and not state.tuning.varies:
        state = moved(recipe, objective, state, step, stride)
    else:
        state = jax.lax.cond(step >= 0, lambda: moved(recipe, objective, state, step, stride), lambda: state)
    return state._replace(step=step + stride)
