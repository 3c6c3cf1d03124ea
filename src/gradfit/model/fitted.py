"""The numbers of a fit, some of which are worked out only when they are first read.

The summary reads them, and `Model` adds the methods that call on it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from gradfit.core.history import History
from gradfit.core.result import StatusName
from gradfit.data.schema import Omissions, Schema
from gradfit.linalg import Value
from gradfit.linalg.preconditioner import Precondition
from gradfit.model.evidence import Evidence, Saved
from gradfit.solve import Checkpoint


def when_asked(work: Callable[[], Value]) -> Value:
    """Stands for the value, in a field that `may_wait`."""
    return cast(Value, _Waiting(work))


def may_wait(*names: str) -> Callable[[type[Value]], type[Value]]:
    """Lets these fields of a dataclass hold the result of `when_asked`."""

    def with_fields(owner: type[Value]) -> type[Value]:
        for name in names:
            setattr(owner, name, _Field(name))
        return owner

    return with_fields


@dataclass
class _Waiting:
    work: Callable[[], Any]


@dataclass
class _Field:
    name: str

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        values = vars(instance)
        if isinstance(waiting := values[self.name], _Waiting):
            values[self.name] = waiting.work()
        return values[self.name]

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.name] = value


@may_wait("error", "evidence")
@dataclass(frozen=True, eq=False)
class Fitted:
    theta: np.ndarray  # the intercept first; 0 there without one
    cost: float
    steps: int
    status: StatusName
    method: str
    precondition: Precondition | None = field(default=None, kw_only=True)  # None for a direct method
    error: float  # the estimated relative error in theta
    rows: int = field(repr=False)  # used in the fit
    has_intercept: bool = field(repr=False)
    history: History | None = field(repr=False)
    omissions: Omissions = field(repr=False)
    schema: Schema | None = field(repr=False)  # None for plain arrays
    evidence: Evidence | Saved = field(repr=False)
    learning_rate: float | None = field(default=None, repr=False)  # as given or chosen, if the method has one
    momentum: float | None = field(default=None, repr=False)
    is_compressed: bool | None = field(default=None, repr=False)  # whether the steps ran on compressed rows
    batch_size: int | None = field(default=None, repr=False)  # as given or chosen; None without mini-batches
    best_step: int | None = field(default=None, repr=False)  # that of `theta`, with stop="validation"
    scale: float | list[float] | None = field(default=None, repr=False)  # σ, for each target, with loss="huber"
    checkpoint: Checkpoint | None = field(default=None, repr=False)  # for `resume`; it is never saved

    @property
    def intercept(self) -> Any:
        """θ₀: a number, or an array with one for each target."""
        return self.theta[0]

    @property
    def coef(self) -> np.ndarray:
        """The slopes θ₁…θₙ."""
        return self.theta[1:]

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def names(self) -> list[str]:
        """One for each slope. Plain arrays go by x1, x2, …"""
        return self._columns.terms

    @property
    def targets(self) -> list[str]:
        return list(self._columns.targets)

    @property
    def rows_dropped(self) -> int:
        return self.omissions.rows

    @property
    def condition(self) -> float | None:
        """The condition number of X once centred and scaled; the Hessian's is its square."""
        return self.evidence.condition

    @property
    def curvature(self) -> tuple[float, float] | None:
        """The Hessian's least and greatest eigenvalue, in the coordinates that the method saw."""
        return self.evidence.curvature

    @property
    def r_squared(self) -> Any:
        """1 − Σ wᵢ(yᵢ − h(xᵢ))² / Σ wᵢ(yᵢ − ȳ)², shaped as `intercept`. Without an intercept, ȳ is taken as 0."""
        return self._as_theta(self.evidence.quality.r_squared[None])[0]

    @property
    def _columns(self) -> Schema:
        return self.schema or Schema.unnamed(len(self.coef), self.theta[0].size)

    def _as_theta(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self.theta.ndim == 1 else values
