"""Averaging the iterates (Ruppert, 1988; Polyak and Juditsky, 1992)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradfit.core.arrays import Array, next_count
from gradfit.core.methods import Tuning, Wrapper
from gradfit.core.objective import Objective, Point


class AverageMemory(NamedTuple):
    iterate: Array
    inner: Any
    updates: Array


@dataclass(frozen=True, kw_only=True)
class Averaged(Wrapper):
    """The loop sees the mean. The iterate, which the inner method moves, stays in the memory."""

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        return self.inner.tune(objective, given)

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> AverageMemory:
        return AverageMemory(phi, self.inner.init(objective, phi, tuning), updates=jnp.int32(0))

    def step(self, objective: Objective, mean: Point, memory: Any, tuning: Tuning) -> tuple[Array, AverageMemory]:
        assert tuning.first_averaged is not None
        iterate, inner = self.inner.step(objective, objective.at(memory.iterate), memory.inner, tuning)
        updates = next_count(memory.updates)
        counted = jnp.maximum(updates - tuning.first_averaged + 1, 1).astype(iterate.dtype)
        return mean.phi + (iterate - mean.phi) / counted, AverageMemory(iterate, inner, updates)
