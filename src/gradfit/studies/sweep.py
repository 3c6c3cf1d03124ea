"""Many learning rates, seeds and batch sizes on the same data."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from gradfit import messages
from gradfit.core.checks import check_count, check_names
from gradfit.core.seeds import as_integer, listed_seeds
from gradfit.data.sources import DataLike
from gradfit.data.streams import Stream
from gradfit.data.synthetic_data import Synthetic
from gradfit.errors import RankWarning
from gradfit.job import opened
from gradfit.model import Model
from gradfit.options import DEFAULTS, chosen
from gradfit.solve.arriving import run_as_rows_arrive
from gradfit.solve.prepare import Grid
from gradfit.solve.running import descend, each_of, finalised, stable_rate
from gradfit.studies.keywords import FitOptions
from gradfit.text import aligned, number

_HISTORY_POINTS = 1_024  # enough for a smooth curve, and fewer than one fit keeps, since every rate has a path


@dataclass(frozen=True, repr=False)
class Sweep(Sequence[Model]):
    """One model for each batch size, learning rate and seed, with the seeds changing fastest."""

    learning_rates: np.ndarray
    batch_sizes: list[int | None]  # [None] without mini-batches
    seeds: list[int]
    models: list[Model]
    stable_rates: np.ndarray  # for each batch size, the largest learning rate that doesn't diverge

    @property
    def stable_rate(self) -> float:
        """The largest that is stable at every batch size."""
        return float(self.stable_rates.min())

    @property
    def costs(self) -> np.ndarray:
        """The final cost of each run, shaped (batch sizes, rates, seeds). It is infinite where the run diverged."""
        costs = [np.inf if model.status == "diverged" else model.cost for model in self.models]
        return np.reshape(costs, (len(self.batch_sizes), len(self.learning_rates), len(self.seeds)))

    def groups(self) -> list[list[Model]]:
        """The runs that differ only in their seed, together."""
        return [self.models[first : first + len(self.seeds)] for first in range(0, len(self), len(self.seeds))]

    def __len__(self) -> int:
        return len(self.models)

    @overload
    def __getitem__(self, index: int) -> Model: ...
    @overload
    def __getitem__(self, index: slice) -> list[Model]: ...
    def __getitem__(self, index: int | slice) -> Model | list[Model]:
        return self.models[index]

    def __repr__(self) -> str:
        table = [["batch size", "learning rate", "status", "steps", "cost", "error"]]
        for (size, rate), group in zip(product(self.batch_sizes, self.learning_rates), self.groups(), strict=True):
            statuses = Counter(model.status for model in group)
            status = ", ".join(f"{count} {name}" if len(statuses) > 1 else name for name, count in statuses.items())
            steps, cost, error = np.median([(model.steps, model.cost, model.error) for model in group], axis=0)
            table.append([f"{size or 0:,}", number(rate, 4), status, f"{steps:,.0f}", number(cost, 7), f"{error:.1e}"])
        text = aligned([row[len(self.batch_sizes) == 1 :] for row in table])
        return text if len(self.seeds) == 1 else f"{text}\nMedians of {len(self.seeds)} seeds."


def sweep(
    X: DataLike,
    y: ArrayLike | None,
    learning_rates: ArrayLike,
    *,
    seeds: int | Iterable[int] | None = None,
    batch_sizes: Iterable[int] | None = None,
    **options: Unpack[FitOptions],
) -> Sweep:
    """Run θ ← θ − α∇J, or another method, once for each learning rate α, and keep each path.

    A rate that diverges or runs out of steps neither raises nor warns: its model's `status` says so.

    Args:
        X, y: as for `fit`.
        learning_rates: one or more positive numbers.
        seeds: a count or the seeds themselves. Each is `fit`'s seed, and draws new rows if X is synthetic.
        batch_sizes: in place of one `batch_size`.
        options: those of `fit`, except `learning_rate` and `resume`. Here `history` is 1,024 points by default.

    >>> [model.status for model in sweep([1, 2, 3], [3, 5, 7], [0.1, 1.0])]
    ['converged', 'diverged']
    """
    check_names(options, ["seeds", "batch_sizes", *DEFAULTS])
    rates = np.asarray(learning_rates, np.float64)
    if rates.ndim != 1 or not len(rates) or not (np.isfinite(rates) & (rates > 0)).all():
        raise ValueError("learning_rates must be a sequence of one or more positive numbers")
    for plural, values in (("learning_rates", rates), ("seeds", seeds), ("batch_sizes", batch_sizes)):
        if values is not None and plural[:-1] in options:
            raise ValueError(f"this sweep takes {plural}, so leave out {plural[:-1]}")
    if options.get("resume") is not None:
        raise ValueError("a sweep can't resume, but `fit` can resume any of its models")
    listed = [as_integer(chosen(options).get("seed", 0))] if seeds is None else listed_seeds(seeds)
    sizes = [options.get("batch_size")] if batch_sizes is None else _listed_sizes(batch_sizes)
    arguments = {"history": _HISTORY_POINTS, **options, "learning_rate": rates[0], "batch_size": sizes[0]}

    if isinstance(X, Synthetic) and seeds is not None:
        parts = [_sweep(X.draw(X.rows, seed=seed), y, arguments, Grid(rates, [seed]), sizes) for seed in listed]
    else:
        parts = [_sweep(X, y, arguments, Grid(rates, listed), sizes)]
    models = [model for same_rate in zip(*(part.models for part in parts), strict=True) for model in same_rate]
    if parts[0].warning:
        warnings.warn(parts[0].warning, RankWarning, stacklevel=2)
    used_sizes = [model.batch_size for model in models[:: len(rates) * len(listed)]]
    return Sweep(rates, used_sizes, listed, models, np.min([part.stable_rates for part in parts], axis=0))


class _Part(NamedTuple):
    models: list[Model]
    stable_rates: list[float]
    warning: str | None


def _sweep(X: Any, y: Any, arguments: dict[str, Any], grid: Grid, sizes: Sequence[int | None]) -> _Part:
    """The rates and the seeds step together. The batch sizes share the prepared data, and each compiles."""
    models, limits, prepared = [], [], None
    with opened(X, y, arguments) as job:
        if isinstance(job.data, Stream) and not job.data.rereadable and len(sizes) > 1:
            raise ValueError("each batch size takes its own pass over the rows, and an iterator can be read only once")
        for size in sizes:
            options = replace(job.options, batch_size=size)
            if isinstance(job.data, Stream):
                prepared, together = run_as_rows_arrive(job.data, options, job.validation, grid)
            else:
                prepared = prepared or next((prepared for _, prepared in job.prepared()), None)
                if prepared is None:
                    raise messages.too_collinear(job.data.features)
                together = descend(prepared, options, grid)
            for (rate, seed), run in zip(product(*grid), each_of(together, grid), strict=True):
                own = {**job.arguments, "learning_rate": rate, "seed": seed, "batch_size": size}
                model = replace(job, options=options, arguments=own).model(finalised(run, prepared, options), prepared)
                models.append(model)
            limits.append(stable_rate(prepared, options))
    assert prepared is not None
    undetermined = np.flatnonzero(prepared.preconditioner.on(run.result.face).undetermined[1:])
    return _Part(models, limits, messages.undetermined_columns(models[0], undetermined, job.options))


def _listed_sizes(batch_sizes: Any) -> list[Any]:
    sizes = list(batch_sizes) if isinstance(batch_sizes, Iterable) else []
    if not sizes or None in sizes:
        raise ValueError(f"batch_sizes must be one or more whole numbers; not {batch_sizes!r}")
    for size in sizes:
        check_count("each of batch_sizes", size, 1)
    return sizes
