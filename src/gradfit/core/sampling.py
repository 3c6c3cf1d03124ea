"""Which rows make up each batch. The choice follows from the seed and the batch's number, so it needs no memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradfit.core.arrays import Array
from gradfit.core.cost import Problem
from gradfit.core.matrices import take

SamplingName: TypeAlias = Literal["shuffle", "replace", "ordered"]
Order: TypeAlias = Callable[[jax.Array], jax.Array]  # from places in an epoch to rows

DEFAULT_BATCH = 256  # large enough to keep a core busy; small data gets four batches instead
_FEISTEL_ROUNDS = 4  # enough to look like a random permutation (Luby and Rackoff, 1988)


class Extent(NamedTuple):
    """The real rows among some that may be padded. As arguments of a program, these numbers don't compile."""

    rows: Any
    batch_size: Any
    side: Any  # of the least square that holds the rows


@dataclass(frozen=True)
class Sampler:
    kind: SamplingName
    batch_size: int | None  # None for the default
    drops_rest: bool  # whether an epoch leaves out the rows that don't fill a batch

    def extent(self, rows: int) -> Extent:
        return Extent(rows, min(self.batch_size or usual_batch(rows), rows), _side(rows))

    def slots(self, most_rows: int) -> int:
        """In each batch. One with fewer rows is filled with rows of no weight, so that all have one shape."""
        return self.extent(most_rows).batch_size

    def per_epoch(self, extent: Extent) -> Any:
        rows, size, _ = extent
        return rows // size if self.drops_rest else (rows - 1) // size + 1

    def last_size(self, extent: Extent) -> Any:
        """Of an epoch's last batch."""
        rows, size, _ = extent
        return size if self.drops_rest or self.kind == "replace" else (rows - 1) % size + 1

    def order(self, key: jax.Array, extent: Extent, most_rows: int) -> Order:
        """One epoch's."""
        if self.kind == "shuffle":
            return permutation(key, extent, most_rows)
        if self.kind == "ordered":
            return lambda places: places

        def drawn(places: jax.Array) -> jax.Array:
            """Each batch has its own key, so that it is the same however many are drawn together."""
            return jax.random.randint(jax.random.fold_in(key, places[0]), places.shape, 0, extent.rows, jnp.int32)

        return jax.vmap(drawn)

    def draw(self, problem: Problem, extent: Extent, order: Order, first: Array | int, count: int) -> Problem:
        """These batches of the epoch, one after the other. Each has on average the whole problem's gradient."""
        (rows, size, _), dtype = extent, problem.y.dtype
        numbers, slots = (
            first + jnp.arange(count, dtype=jnp.int32)[:, None],
            jnp.arange(self.slots(len(problem.y)), dtype=jnp.int32),
        )
        # Without the barrier, XLA compiles the shuffle again for X, for y and for the weights.
        indices = jax.lax.optimization_barrier(order(jnp.minimum(numbers * size + slots, rows - 1)).ravel())
        weights = None if problem.weights is None else take(problem.weights, indices)
        if len(slots) > 1:
            sizes = jnp.where(numbers < rows // size, size, self.last_size(extent))
            shares = jnp.where(slots < sizes, size / sizes.astype(dtype), 0).reshape(-1, 1)
            weights = shares * (1 if weights is None else weights)
        return problem._replace(
            X=take(problem.X, indices),
            y=take(problem.y, indices),
            weights=weights,
            total_weight=problem.total_weight * (size / jnp.asarray(rows, dtype)),
        )


def usual_batch(rows: int) -> int:
    return min(DEFAULT_BATCH, math.ceil(rows / 4))


def permutation(key: jax.Array, extent: Extent, most_rows: int) -> Order:
    """Of the rows, to be read at any places: `jax.random.permutation` sorts, which outweighs an epoch.

    A Feistel network permutes a square of indices. The few that land past the end go round again.
    """
    (count, _, side), longest_side = extent, _side(most_rows)
    offsets = jax.random.randint(key, (_FEISTEL_ROUNDS * longest_side,), 0, side, jnp.int32)

    def permute(index: jax.Array) -> jax.Array:
        left, right = jax.lax.div(index, jnp.int32(side)), jax.lax.rem(index, jnp.int32(side))
        for turn in range(_FEISTEL_ROUNDS):
            moved = left + offsets.at[turn * side + right].get(mode="promise_in_bounds", wrap_negative_indices=False)
            left, right = right, jnp.where(moved < side, moved, moved - side)
        return left * side + right

    # Where each index past the end leads, worked out on those few alone.
    spare = jax.lax.while_loop(
        lambda state: (state[0] >= count).any() & (state[1] < 2 * side),
        lambda state: (jnp.where(state[0] >= count, permute(state[0]), state[0]), state[1] + 1),
        (jnp.minimum(count - 1 + jnp.arange(2 * longest_side, dtype=jnp.int32), side * side - 1), 0),
    )[0]

    def row_at(places: jax.Array) -> jax.Array:
        index = permute(places.astype(jnp.int32))
        return jnp.where(index < count, index, spare[jnp.maximum(index - (count - 1), 0)])

    return row_at


def _side(rows: int) -> int:
    return math.isqrt(rows - 1) + 1
