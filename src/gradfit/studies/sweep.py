"""Many learning rates, seeds and batch sizes on the same data."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple, Unpack, overload

import jax
import numpy as np
from numpy.typing import ArrayLike

from gradfit import messages
from gradfit.data.given import DataLike
from gradfit.data.synthetic_data import Synthetic
from gradfit.errors import RankWarning
from gradfit.job import opened
from gradfit.model import Model
from gradfit.model.fitted import may_wait, when_asked
from gradfit.options import DEFAULTS, chosen
from gradfit.routes import routes
from gradfit.solve import Plan, running
from gradfit.solve.arriving import as_rows_arrive
from gradfit.solve.prepare import Grid, Prepared, first_prepared
from gradfit.solve.running import Solution, finalised, stable_rate
from gradfit.studies import FitOptions
from gradfit.support.checks import as_integer, check_count, check_names, listed_seeds
from gradfit.support.output import aligned, number

_HISTORY_POINTS = 1_024  # enough for a smooth curve, and fewer than one fit keeps, since every rate has a path
_TOGETHER_VALUES = 2**24  # of the synthetic rows whose seeds step together: 128 MB


@may_wait("stable_rates")
@dataclass(frozen=True, repr=False)
class Sweep(Sequence[Model]):
    """One model for each batch size, learning rate and seed, with the seeds changing fastest."""

    learning_rates: np.ndarray
    batch_sizes: list[int | None]  # [None] without mini-batches
    seeds: list[int]
    models: list[Model]
    stable_rates: np.ndarray  # for each batch size: exact on all rows, and a safe lower bound for batches

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "stable_rates": self.stable_rates}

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
    if any(map(callable, np.array(learning_rates, object).flat)):
        raise ValueError("a sweep takes constant rates; to try schedules, call fit with each, or compare them")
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
        count = math.ceil(len(listed) / max(_TOGETHER_VALUES // (X.rows * (X.features + 1)), 1))
        groups = [list(some) for some in np.array_split(np.array(listed, object), count)]
        parts = [
            _sweep([X.draw(X.rows, seed=seed) for seed in some], y, arguments, Grid(rates, some), sizes)
            for some in groups
        ]
    else:
        parts = [_sweep([X], y, arguments, Grid(rates, listed), sizes)]
    table = np.concatenate([part.models for part in parts], axis=2)
    if parts[0].warning:
        warnings.warn(parts[0].warning, RankWarning, stacklevel=2)
    limits = [part.stable_rates for part in parts]
    used_sizes = [model.batch_size for model in table[:, 0, 0]]
    return Sweep(
        rates, used_sizes, listed, list(table.flat), when_asked(lambda: np.min([limit() for limit in limits], axis=0))
    )


class _Part(NamedTuple):
    models: np.ndarray  # (batch sizes, rates, seeds)
    stable_rates: Callable[[], np.ndarray]
    warning: str | None


def _sweep(sources: list[Any], y: Any, arguments: dict[str, Any], grid: Grid, sizes: Sequence[int | None]) -> _Part:
    """On one source of data, or on one for each seed.

    The rates and the seeds step together. The batch sizes share the prepared data, and each compiles.
    """
    models, used, prepared, place = [], [], list[Prepared](), 0
    with ExitStack() as stack:
        jobs = [stack.enter_context(opened(X, y, arguments)) for X in sources]
        source, (spec, controls) = jobs[0].source, jobs[0].options.parts()
        if not source.shape.is_rereadable and len(sizes) > 1:
            raise ValueError("each batch size takes its own pass over the rows, and an iterator can be read only once")
        for size in sizes:
            plans = [
                Plan(spec, each, controls) for each in routes(source.shape, replace(jobs[0].options, batch_size=size))
            ]
            if source.shape.kind == "stream":
                together = as_rows_arrive(source, plans[0], grid)
                seeds, prepared = [together], [together.prepared]
            else:
                if not prepared:
                    (place, *_), prepared = zip(*(first_prepared(job.source, plans) for job in jobs), strict=True)
                run = running.descend(prepared[0], plans[place], grid, prepared[1:])
                seeds = [
                    Solution(job.source, plans[place], data, *run) for job, data in zip(jobs, prepared, strict=True)
                ]
            _, plan, _, result, state, *_ = seeds[0]
            leaves, structure = jax.tree.flatten(jax.device_get((result, state and state._replace(history=None))))
            for rate, seed in np.ndindex(len(grid.rates), len(grid.seeds)):
                result, state = jax.tree.unflatten(structure, [leaf[seed, rate] for leaf in leaves])
                solution = seeds[seed % len(seeds)]
                solution = solution._replace(result=finalised(result, solution.prepared, plan), state=state)
                own = {"learning_rate": grid.rates[rate], "seed": grid.seeds[seed], "batch_size": size}
                models.append(jobs[0]._replace(arguments={**jobs[0].arguments, **own}).model(solution))
            used.append((prepared, plan))

        limit = stable_rate if isinstance(jobs[0].options.method, str) else lambda *_: np.nan

        @cache
        def stable_rates() -> np.ndarray:
            limits = np.array([np.min([limit(data, plan) for data in some]) for some, plan in used])
            used.clear()  # which frees the rows
            return limits

        if not prepared[0].unmeasured:  # it is cheap, and the rows may change later
            stable_rates()
    warning = messages.undetermined_columns(models[0], solution)
    return _Part(np.reshape(np.array(models), (len(sizes), len(grid.rates), -1)), stable_rates, warning)


def _listed_sizes(batch_sizes: Any) -> list[Any]:
    sizes = list(batch_sizes) if isinstance(batch_sizes, Iterable) else []
    if not sizes or None in sizes:
        raise ValueError(f"batch_sizes must be one or more whole numbers; not {batch_sizes!r}")
    for size in sizes:
        check_count("each of batch_sizes", size, 1)
    return sizes
