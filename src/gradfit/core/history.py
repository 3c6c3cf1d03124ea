"""The path of a descent, in bounded memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.linalg import Array


class History(NamedTuple):
    """Points on the path, the first and the last among them. Inside `jit`, unused slots have step -1."""

    step: Array
    theta: Array
    cost: Array
    validation: Array | None = None  # the cost on the validation rows, without the penalty


def empty(points: int, theta: Array, has_validation: bool) -> History:
    blank = jnp.full((points, *theta.shape), jnp.nan, theta.dtype)
    return History(jnp.full(points, -1, jnp.int32), blank, blank[:, 0, 0], blank[:, 0, 0] if has_validation else None)


def record(history: History, point: History, taken: Array, most: Array) -> History:
    """Keep every step if they all fit. Otherwise fill half the slots so, and space the rest geometrically.

    `taken` and `most` count the steps of this call: those so far, and the limit.
    """
    points = len(history.step)
    half = points // 2
    thinned = half + (jnp.log(jnp.maximum(taken, half) / half) / _log_spacing(points, most)).astype(taken.dtype)
    slot = jnp.where(most < points, taken, jnp.minimum(taken, jnp.minimum(thinned, points - 1)))
    return jax.tree.map(lambda kept, new: jnp.asarray(kept).at[slot].set(new), history, point)


def gap(points: int, taken: Array, most: Array) -> Array:
    """The most steps that can pass from here without missing a slot."""
    spaced = (taken * jnp.expm1(_log_spacing(points, most))).astype(taken.dtype)
    return jnp.where((most < points) | (taken < points // 2), 1, jnp.maximum(spaced, 1))


def joined(first: History, second: History) -> History:
    """Of NumPy arrays. If both hold the step at which they meet, the second's stands."""
    is_earlier = first.step < second.step[0]
    return jax.tree.map(lambda early, late: np.concatenate([early[is_earlier], late]), first, second)


def _log_spacing(points: int, most: Array) -> Array:
    half = points // 2
    return jnp.log(jnp.maximum(most, points) / half) / (points - half)
