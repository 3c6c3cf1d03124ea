"""Why a descent stopped, as a value that can pass through `jit` and `vmap`."""

from dataclasses import dataclass

import jax
import numpy as np

from gradfit.core.cost import Array

NAMES = ("running", "converged", "max_steps", "cost_change", "stalled", "diverged")
RUNNING, CONVERGED, MAX_STEPS, COST_CHANGE, STALLED, DIVERGED = range(len(NAMES))


@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
class Status:
    """Compares with its name: `status == "converged"` is a boolean array, traced or batched as the run was."""

    code: Array

    def __eq__(self, other: object) -> Array:
        if isinstance(other, Status):
            return self.code == other.code
        if other not in NAMES:
            raise ValueError(f"a status is one of {', '.join(NAMES[1:])}; not {other!r}")
        return self.code == NAMES.index(other)

    def __ne__(self, other: object) -> Array:
        return ~self.__eq__(other)

    def __getitem__(self, index: int) -> "Status":
        return Status(self.code[index])

    def __len__(self) -> int:
        return len(self.code)

    def __repr__(self) -> str:
        if isinstance(self.code, jax.core.Tracer):
            return f"Status({self.code})"
        return str(np.take(NAMES, np.asarray(self.code)))
