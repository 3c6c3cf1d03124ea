"""Seeded shuffling and mini-batches."""

import math

import jax
import jax.numpy as jnp

from gradfit.core.cost import Array, Problem


def shuffled(key: Array, count: int) -> Array:
    """A permutation of range(count) in linear time: `jax.random.permutation` sorts, which outweighs an epoch.

    A Feistel network permutes a square of indices. The few that land past the end go round again.
    """
    side = math.isqrt(count - 1) + 1
    rounds = jax.random.randint(key, (4, side), 0, side, jnp.int32)

    def permute(index: Array) -> Array:
        left, right = jnp.divmod(index, side)
        for offsets in rounds:
            moved = left + offsets.at[right].get(mode="promise_in_bounds")
            left, right = right, jnp.where(moved < side, moved, moved - side)
        return left * side + right

    # Where each index past the end leads, worked out on those few alone.
    spare = jax.lax.while_loop(
        lambda state: (state[0] >= count).any() & (state[1] < len(state[0])),
        lambda state: (jnp.where(state[0] >= count, permute(state[0]), state[0]), state[1] + 1),
        (jnp.arange(count - 1, side * side, dtype=jnp.int32), 0),
    )[0]
    index = permute(jnp.arange(count, dtype=jnp.int32))
    return spare[jnp.maximum(index - (count - 1), 0)] * (index >= count) + index * (index < count)


def batch(problem: Problem, indices: Array) -> Problem:
    """Some rows, as a problem whose gradient is on average the whole one's."""
    X, y, weights = jax.tree.map(
        lambda values: values.at[indices].get(mode="promise_in_bounds"), (problem.X, problem.y, problem.weights)
    )
    return problem._replace(X=X, y=y, weights=weights, total=problem.total * (len(indices) / len(problem.y)))
