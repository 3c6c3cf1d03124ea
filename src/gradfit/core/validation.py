"""Early stopping: the point with the least cost on other rows, and when to give up waiting for a better one."""

from typing import NamedTuple

import jax.numpy as jnp

from gradfit.core.arrays import Array

_PATIENCE = 20  # moves without a fall, plus half of those that came before the last fall


class Best(NamedTuple):
    phi: Array
    cost: Array  # on the validation rows
    step: Array
    last_fall: Array  # the move at which that cost last fell by more than `tol` of itself
    idle: Array  # the steps that were no move


def none_yet(phi: Array) -> Best:
    return Best(
        phi, cost=jnp.full((), jnp.inf, phi.dtype), step=jnp.int32(0), last_fall=jnp.int32(0), idle=jnp.int32(0)
    )


def updated(best: Best, phi: Array, cost: Array, step: Array, tol: Array, is_idle: Array | bool) -> Best:
    is_better = cost < best.cost
    return Best(
        phi=jnp.where(is_better, phi, best.phi),
        cost=jnp.where(is_better, cost, best.cost),
        step=jnp.where(is_better, step, best.step),
        last_fall=jnp.where(cost + tol * jnp.abs(cost) < best.cost, step - best.idle, best.last_fall),
        idle=best.idle + is_idle,
    )


def has_stopped_falling(best: Best, step: Array) -> Array:
    return step - best.idle - best.last_fall >= _PATIENCE + best.last_fall // 2
