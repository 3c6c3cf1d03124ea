"""What `path` returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, overload

import numpy as np

from gradfit.data.folds import Label
from gradfit.model import Model
from gradfit.text import aligned, number

PenaltyName: TypeAlias = Literal["l1", "l2"]

_SHOWN_VALUES = 12


@dataclass(frozen=True, repr=False, eq=False)
class Path(Sequence[Model]):
    """A model for each value of the penalty. Each is made when it is first asked for."""

    penalty: PenaltyName
    values: np.ndarray
    standardized: bool  # whether the values are penalties on the slopes of standardized columns
    theta: np.ndarray  # a θ for each value
    names: list[str]
    folds: list[Label] | None
    scores: np.ndarray | None  # (folds, values): on each fold, of the fit to the others
    fold_weights: np.ndarray | None
    measure: str  # what a score is
    fit_at: Callable[[int], Model]
    _models: dict[int, Model] = field(default_factory=dict)

    @property
    def mean_scores(self) -> np.ndarray:
        """Over all the rows, so a larger fold counts for more."""
        if self.scores is None:
            raise ValueError("only a path with folds has scores and a best model; pass folds=5")
        return np.average(self.scores, axis=0, weights=self.fold_weights)

    @property
    def best_value(self) -> float:
        return float(self.values[self.mean_scores.argmin()])

    @property
    def best(self) -> Model:
        """Fitted on all the rows, at the value with the least mean score."""
        return self[int(self.mean_scores.argmin())]

    def __len__(self) -> int:
        return len(self.values)

    @overload
    def __getitem__(self, index: int) -> Model: ...
    @overload
    def __getitem__(self, index: slice) -> list[Model]: ...
    def __getitem__(self, index: int | slice) -> Model | list[Model]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[index]
        if at not in self._models:
            self._models[at] = self.fit_at(at)
        return self._models[at]

    def __repr__(self) -> str:
        shown = set(np.linspace(0, len(self) - 1, _SHOWN_VALUES).round().astype(int).tolist())
        best = None if self.scores is None else int(self.mean_scores.argmin())
        table = [[self.penalty, "slopes not 0", *([] if best is None else [self.measure, ""])]]
        for at in sorted(shown if best is None else shown | {best}):
            score = [] if best is None else [number(self.mean_scores[at], 7), "best" if at == best else ""]
            table.append([number(self.values[at], 4), f"{np.count_nonzero(self.theta[at, 1:]):,}", *score])
        units = "standardized columns" if self.standardized else "the columns as given"
        lines = [aligned(table), f"The penalty is on the slopes of {units}."]
        if best is not None:
            again = f"{self.penalty}={self.best_value!r}{', standardize=True' * self.standardized}"
            lines.append(f"To repeat the best fit, give `fit` {again}, and the other options.")
        return "\n".join(lines)
