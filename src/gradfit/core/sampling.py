"""Which rows make up each batch. The choice follows from the seed and the batch's number, so it needs no memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from gradfit.core.arrays import Array
from gradfit.core.cost import Problem
from gradfit.core.matrices import take

SamplingName: TypeAlias = Literal["shuffle", "replace", "ordered"]
Order: TypeAlias = Callable[[jax.Array], jax.Array]  # from places in an epoch to rows

_FEISTEL_ROUNDS = 4  # enough to look like a random permutation (Luby and Rackoff, 1988)


@dataclass(frozen=True)
class Sampler:
    kind: SamplingName
    batch_size: int
    drops_rest: bool  # whether an epoch leaves out the rows that don't fill a batch

    def size(self, rows: int) -> int:
        return min(self.batch_size, rows)

    def per_epoch(self, rows: int) -> int:
        return rows // self.size(rows) if self.drops_rest else math.ceil(rows / self.size(rows))

    def last_size(self, rows: int) -> int:
        """Of an epoch's last batch."""
        is_whole = self.drops_rest or self.kind == "replace"
        return self.size(rows) if is_whole else rows - (self.per_epoch(rows) - 1) * self.size(rows)

    def order(self, key: jax.Array, rows: int) -> Order:
        """One epoch's."""
        if self.kind == "shuffle":
            return permutation(key, rows)
        if self.kind == "ordered":
            return lambda places: places

        def drawn(places: jax.Array) -> jax.Array:
            """Each batch has its own key, so that it is the same however many are drawn together."""
            return jax.random.randint(jax.random.fold_in(key, places[0]), places.shape, 0, rows, jnp.int32)

        return jax.vmap(drawn)

    def draw(self, problem: Problem, order: Order, first: Array | int, count: int) -> Problem:
        """These batches of the epoch, one after the other. Each has on average the whole problem's gradient."""
        rows = len(problem.y)
        size, last_size = self.size(rows), self.last_size(rows)
        numbers = first + jnp.arange(count, dtype=jnp.int32)[:, None]
        places = numbers * size + jnp.arange(size, dtype=jnp.int32)
        indices = order(jnp.minimum(places, rows - 1)).ravel()
        weights = None if problem.weights is None else take(problem.weights, indices)
        if last_size < size:  # a short batch is filled with rows of no weight, so that all have one shape
            shares = jnp.where(numbers < rows // size, 1, (places < rows) * (size / last_size)).reshape(-1, 1)
            weights = shares.astype(problem.y.dtype) * (1 if weights is None else weights)
        return problem._replace(
            X=take(problem.X, indices),
            y=take(problem.y, indices),
            weights=weights,
            total_weight=problem.total_weight * (size / rows),
        )


def permutation(key: jax.Array, count: int) -> Order:
    """Of range(count), to be read at any places: `jax.random.permutation` sorts, which outweighs an epoch.

    A Feistel network permutes a square of indices. The few that land past the end go round again.
    """
    side = math.isqrt(count - 1) + 1
    rounds = jax.random.randint(key, (_FEISTEL_ROUNDS, side), 0, side, jnp.int32)

    def permute(index: jax.Array) -> jax.Array:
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

    def row_at(places: jax.Array) -> jax.Array:
        index = permute(places)
        return jnp.where(index < count, index, spare[jnp.maximum(index - (count - 1), 0)])

    return row_at
