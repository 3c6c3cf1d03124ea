"""Averaging the iterates (Ruppert, 1988; Polyak and Juditsky, 1992)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradfit.core.arrays import Array, next_count
from gradfit.core.methods import Method, Traits, Tuning
from gradfit.core.objective import Objective, Point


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
