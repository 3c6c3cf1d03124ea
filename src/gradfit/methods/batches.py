"""Stochastic descent: which rows make up each batch, the noise that they add, the steps, and the mean of those.

A batch follows from the seed and its number, so the choice needs no memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradfit.core.cost import Problem
from gradfit.core.curvature import Curvature, greatest_second_derivative, measure
from gradfit.core.methods import Method, Traits, Tuning
from gradfit.core.objective import Objective, Point
from gradfit.core.task import Pace
from gradfit.linalg import Array, Scalar, as_key, next_count
from gradfit.linalg.matrices import Matrix, Sparse, as_dense, row_length, take

SamplingName: TypeAlias = Literal["shuffle", "replace", "ordered"]
Order: TypeAlias = Callable[[jax.Array], jax.Array]  # from places in an epoch to rows

DEFAULT_BATCH = 256  # large enough to keep a core busy; small data gets four batches instead
GPU_BATCH = 16_384  # whose work is about as long as starting its kernels
_GPU_RUN = 64  # batches between two of a GPU's waits for the host
_FEISTEL_ROUNDS = 4  # enough to look like a random permutation (Luby and Rackoff, 1988)
_SQUARED_VALUES = 2**15
CountName: TypeAlias = Literal["epochs", "batches"]
_BLOCK_VALUES = 2**14  # batches are gathered this many values ahead, so that the waits for memory overlap
_LEAST_BLOCKS = 8  # in the pool, most of which may be padding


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
    on_a_gpu: bool = False

    def extent(self, rows: int) -> Extent:
        return Extent(rows, min(self.batch_size or usual_batch(rows, self.on_a_gpu), rows), _side(rows))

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


def usual_batch(rows: int, on_a_gpu: bool = False) -> int:
    return min(GPU_BATCH if on_a_gpu else DEFAULT_BATCH, math.ceil(rows / 4))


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


def row_curvatures(objective: Objective, rows: Array | int) -> Array:
    """The greatest curvature of a batch of each one row: its weight times ‖x‖², in the optimizer's coordinates."""
    problem, (shift, basis) = objective.pool.rows, objective.given.coordinates(objective.precondition)
    if isinstance(problem.X, Sparse) and basis.ndim == 1:  # the square is multiplied out, to keep X sparse
        shift, scales = shift[:, None], basis[:, None] ** 2
        squares = problem.X.squared() @ scales - 2 * (problem.X @ (shift * scales)) + (shift**2 * scales).sum()
    elif isinstance(problem.X, Sparse):
        squares = ((problem.X @ basis - shift @ basis) ** 2).sum(axis=1, keepdims=True)
    else:
        squares = _dense_squares(problem.X, shift, basis)
    squares = jnp.where(jnp.arange(len(squares))[:, None] < rows, squares + problem.ones, 0)  # the rest is padding
    return squares if problem.weights is None else squares * problem.weights * rows / problem.total_weight


def _dense_squares(X: Matrix, shift: Array, basis: Array) -> Array:
    """A block at a time, so that no copy of X is made."""
    rows = X.shape[0]
    size = min(max(_SQUARED_VALUES // X.shape[1], 1), rows)

    def of_block(first: Array) -> Array:
        centred = take(X, jnp.minimum(first + jnp.arange(size), rows - 1)) - shift
        return ((centred * basis if basis.ndim == 1 else centred @ basis) ** 2).sum(axis=1)

    return jax.lax.map(of_block, jnp.arange(0, rows, size)).reshape(-1, 1)[:rows]


def batch_noise(objective: Objective, sampler: Sampler, extent: Extent) -> Array:
    """Below the rate 2 / (L + this), each step shrinks the expected squared error."""
    rows, size, _ = extent

    def variance(size: Scalar) -> Scalar:
        """Of a batch's mean, over that of one row."""
        return 1 / size if sampler.kind == "replace" else (rows - size) / size / jnp.maximum(rows - 1, 1)

    batches = sampler.per_epoch(extent)
    mean_variance = ((batches - 1) * variance(size) + variance(sampler.last_size(extent))) / batches
    return mean_variance * _noise_of_one_row(objective, rows) * greatest_second_derivative(objective)


def _noise_of_one_row(objective: Objective, rows: Array) -> Array:
    """The greatest eigenvalue of H⁻¹·mean(‖x‖²·xxᵀ). Where that matrix would be too large, a bound on it."""
    problem, preconditioner, curvatures = objective.pool.rows, objective.given, row_curvatures(objective, rows)
    if isinstance(problem.X, Sparse) or preconditioner.root is None:
        return curvatures.max()
    slopes = (as_dense(problem.X) - preconditioner.mean) @ preconditioner.whitener
    whitened = jnp.pad(slopes, ((0, 0), (1, 0))).at[:, 0].set(problem.ones)
    shares = (1 if problem.weights is None else problem.weights) / problem.total_weight
    return jnp.linalg.eigvalsh(whitened.T @ (shares * curvatures * whitened))[-1]


class BatchMemory(NamedTuple):
    inner: Any
    anchor: Point | None  # SVRG's: the point at the start of the epoch


@dataclass(frozen=True)
class Batches(Pace):
    """The textbook's batches (Robbins and Monro, 1951), or with `corrects`, SVRG (Johnson and Zhang, 2013)."""

    sampler: Sampler
    count: CountName
    corrects: bool
    is_singly: bool = False  # whether batches are drawn and counted one at a time

    def curvature(self, objective: Objective) -> Curvature:
        """SVRG needs a quarter of the rate that suits the worst batch.

        It gains nothing from a rate so high that an epoch shrinks the error more than e⁴ times: that only adds noise.
        """
        (least, greatest), (rows, size, _) = measure(objective), self._extent(objective)
        steepest = 1 if objective.loss.is_quadratic else greatest_second_derivative(objective)
        safe = 4 * (greatest + steepest * row_curvatures(objective, rows).max() / size)
        greatest = jnp.maximum(safe, least * rows / size / 4)
        return Curvature(greatest / 10, greatest)  # which asks for a modest momentum

    def noise(self, objective: Objective) -> Scalar:
        return batch_noise(objective, self.sampler, self._extent(objective))

    def with_own_memory(self, memory: Any, blank: Point) -> BatchMemory:
        return BatchMemory(memory, blank if self.corrects else None)

    def steps_per_epoch(self, objective: Objective) -> Array | int:
        return 1 if self.count == "epochs" else self.sampler.per_epoch(self._extent(objective))

    def epoch_length(self, rows: int) -> int:
        """In steps."""
        return 1 if self.count == "epochs" else self.sampler.per_epoch(self.sampler.extent(rows))

    def stride(self, objective: Objective, step: Array) -> Array | int:
        """To the end of the epoch. Judging takes many times as long as a small batch."""
        if self.count == "epochs" or self.is_singly:
            return 1
        return self.steps_per_epoch(objective) - self._place(objective, step)[1]

    def singly(self) -> Pace:
        return replace(self, is_singly=True)

    def steps(self, method: Method, objective: Objective, state: Any, step: Array, count: Any) -> tuple[Array, Any]:
        point, memory = state.point, state.memory
        # A batch is too few rows to estimate a scale from, so it takes that of them all.
        objective = replace(objective, loss=replace(objective.loss, held_scale=objective.scale(point.phi)))
        assert objective.seed is not None
        rows, extent = objective.pool.rows, self._extent(objective)
        size = self.sampler.slots(len(rows.y))
        epoch, first = self._place(objective, step)
        count = self.sampler.per_epoch(extent) if self.count == "epochs" else count
        order = self.sampler.order(jax.random.fold_in(as_key(objective.seed), epoch), extent, len(rows.y))
        anchor = memory.anchor and jax.tree.map(lambda new, old: jnp.where(first == 0, new, old), point, memory.anchor)
        block_rows = min(_BLOCK_VALUES // row_length(rows.X), len(rows.y) // _LEAST_BLOCKS)
        ahead = min(_GPU_RUN, len(rows.y) // size) if self.sampler.on_a_gpu else block_rows // size
        ahead = 1 if self.is_singly else max(ahead, 1)

        def update(batch: Objective, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            batch = replace(batch, anchor=anchor)
            return method.step(batch, batch.at(carry[0]), carry[1], state.tuning)

        def if_due(index: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            after = update(objective.on(self.sampler.draw(rows, extent, order, first + index, 1)), carry)
            return jax.tree.map(partial(jnp.where, index < count), after, carry)

        def through_block(number: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            if self.sampler.on_a_gpu:  # which waits for the host at each turn, unless a loop's length is known
                return jax.lax.fori_loop(0, ahead, lambda at, carry: if_due(number * ahead + at, carry), carry)
            block = objective.on(self.sampler.draw(rows, extent, order, first + number * ahead, ahead))
            if ahead == 1:
                return update(block, carry)
            updates = jnp.minimum(count - number * ahead, ahead)
            return jax.lax.fori_loop(0, updates, lambda at, carry: update(block.part(at * size, size), carry), carry)

        phi, inner = jax.lax.fori_loop(0, (count + ahead - 1) // ahead, through_block, (point.phi, memory.inner))
        return phi, BatchMemory(inner, anchor)

    def _extent(self, objective: Objective) -> Extent:
        return objective.pool.extent or self.sampler.extent(len(objective.pool.rows.y))

    def _place(self, objective: Objective, step: Array) -> tuple[Array, Array]:
        """The epoch that this step begins in, and how many of its batches are done."""
        start = objective.pool.place
        epochs, batches = jnp.divmod(step - start.step, self.steps_per_epoch(objective))
        return start.epoch + epochs, batches


class AverageMemory(NamedTuple):
    iterate: Array
    inner: Any
    updates: Array


@dataclass(frozen=True)
class Averaged(Method):
    """The mean of the iterates (Ruppert, 1988; Polyak and Juditsky, 1992), which stay in the memory."""

    inner: Method

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return self.inner.traits._replace(stays_at_first=False)

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        return self.inner.tune(objective, given)

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> AverageMemory:
        return AverageMemory(phi, self.inner.init(objective, phi, tuning), updates=jnp.int32(0))

    def step(self, objective: Objective, mean: Point, memory: Any, tuning: Tuning) -> tuple[Array, AverageMemory]:
        iterate, inner = self.inner.step(objective, objective.at(memory.iterate), memory.inner, tuning)
        updates = next_count(memory.updates)
        counted = jnp.maximum(updates - tuning.first_averaged + 1, 1).astype(iterate.dtype)
        return mean.phi + (iterate - mean.phi) / counted, AverageMemory(iterate, inner, updates)
