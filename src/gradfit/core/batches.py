"""Mini-batches: a method that runs another method's steps, each on a few of the rows."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradfit.core.arrays import Array, Scalar
from gradfit.core.batch_noise import batch_noise, row_curvatures
from gradfit.core.curvature import Curvature, greatest_second_derivative, measure
from gradfit.core.matrices import row_length
from gradfit.core.methods import Method
from gradfit.core.objective import Objective, Point
from gradfit.core.sampling import Extent, Sampler
from gradfit.core.seeds import as_key
from gradfit.core.task import Pace

CountName: TypeAlias = Literal["epochs", "batches"]

_BLOCK_VALUES = 2**14  # batches are gathered this many values ahead, so that the waits for memory overlap
_LEAST_BLOCKS = 8  # in the pool, most of which may be padding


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
        ahead = 1 if self.is_singly else max(block_rows // size, 1)

        def update(batch: Objective, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            batch = replace(batch, anchor=anchor)
            return method.step(batch, batch.at(carry[0]), carry[1], state.tuning)

        def through_block(number: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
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
