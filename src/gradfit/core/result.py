"""How a descent ended, as values that can pass through `jit` and `vmap`."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import jax
import numpy as np

from gradfit.core.history import History
from gradfit.linalg import Array
from gradfit.linalg.preconditioner import Face

StatusName: TypeAlias = Literal["running", "converged", "max_steps", "cost_change", "stalled", "diverged", "validation"]
NAMES: tuple[StatusName, ...] = get_args(StatusName)
RUNNING, CONVERGED, MAX_STEPS, COST_CHANGE, STALLED, DIVERGED, VALIDATION = range(len(NAMES))


@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
class Status:
    """Compares with its name: `status == "converged"` is a boolean array, traced or batched as the run was."""

    code: Array

    @property
    def name(self) -> StatusName:
        """Of one run that isn't traced."""
        return NAMES[int(self.code)]

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        if isinstance(other, Status):
            return self.code == other.code
        if other not in NAMES:
            raise ValueError(f"a status is one of {', '.join(NAMES[1:])}; not {other!r}")
        return self.code == NAMES.index(other)

    def __ne__(self, other: object) -> Array:  # type: ignore[override]
        return ~self.__eq__(other)

    def __getitem__(self, index: int) -> "Status":
        return Status(self.code[index])

    def __len__(self) -> int:
        return len(self.code)

    def __repr__(self) -> str:
        if isinstance(self.code, jax.core.Tracer):
            return f"Status({self.code})"
        return str(np.take(NAMES, np.asarray(self.code)))


class Result(NamedTuple):
    """The end of a run. `error` estimates the relative error in `theta`; it is NaN if the loss had no derivative."""

    theta: Array
    cost: Array
    steps: Array
    status: Status
    error: Any
    history: History | None
    learning_rate: Array | None = None  # as given or chosen; None if the method has no constant one
    momentum: Array | None = None
    best_step: Array | None = None  # that of `theta`, with stop="validation"
    scale: Array | None = None  # of each target, if the loss estimates it
    ties: Array | None = None  # (n,): the slopes that differ between the optima of a loss with corners
    dual_square: Array | None = None  # the mean square of such a loss's slopes there, for the worst target
    may_move: Array | None = None  # (n, k): with kinks, the slopes that the kinks don't surely hold
    face: Face | None = None

    @property
    def converged(self) -> Array:
        return self.status == "converged"

    def squeezed(self) -> "Result":
        """Without the axis of targets, if there is only one."""
        if self.theta.shape[1] > 1:
            return self
        history = self.history and self.history._replace(theta=self.history.theta[..., 0])
        return self._replace(
            theta=self.theta[:, 0], history=history, scale=None if self.scale is None else self.scale[0]
        )
