"""Fits along a range of penalties, and their cross-validation."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeAlias, Unpack, get_args, overload

import jax
import numpy as np
from numpy.typing import ArrayLike

from gradfit.core.cost import compressed_problem
from gradfit.core.losses import Loss, as_loss
from gradfit.core.penalty import Penalty
from gradfit.core.result import Result
from gradfit.data.blocks import in_threads
from gradfit.data.compressed import Compressed
from gradfit.data.folds import Divider, Folds, Label, check_folds, complements
from gradfit.data.given import Data, DataLike, compressed_parts, merged
from gradfit.data.moments import column_spreads
from gradfit.data.other_rows import mean_losses
from gradfit.data.residuals import gradient_on_a_factor
from gradfit.data.rows import Rows
from gradfit.data.schema import Schema
from gradfit.data.source import Source, require_terms
from gradfit.data.streams import Stream, in_background
from gradfit.data.tables import READING_OPTIONS, as_names
from gradfit.errors import ConvergenceWarning
from gradfit.errors import EmptyTableError as EmptyTableError
from gradfit.job import as_given, from_every_host, opened
from gradfit.linalg import as_columns, reciprocal, typical_deviation
from gradfit.linalg.preconditioner import column_scale, precondition
from gradfit.linalg.rank import unexamined_space
from gradfit.messages import outcome, reported
from gradfit.model import Model
from gradfit.options import DEFAULTS, Options, chosen
from gradfit.routes import access, final_error, routes, shares_a_factor
from gradfit.solve import Controls, Plan
from gradfit.solve.paths import curvature_range, lasso_path, ridge_path
from gradfit.solve.running import in_the_loop, solved
from gradfit.solve.working_set import TIE, Gradients, by_working_set, next_columns, widened
from gradfit.studies import FitOptions
from gradfit.support.checks import check_choice, check_names
from gradfit.support.jax_settings import own_settings
from gradfit.support.output import aligned, number

PenaltyName: TypeAlias = Literal["l1", "l2"]

_SHOWN_VALUES = 12
_PROBLEM = ("intercept", "l2", "bounds", "standardize", "loss")
_VALUES, _MORE_VALUES, _MOST_VALUES = 100, 20, 1_000
_TRIES = 3  # after which no column leaves a working set, so that none can cycle
_MATTERS = 1e-4  # of the score: a smaller gain over the last few values shows that the penalty no longer does
_PERFECT = 1e-20  # of the first score
_L1_RANGE, _WIDE_L1_RANGE = 1e-3, 1e-2  # with no more rows than columns, a lower penalty only interpolates
_RIDGE_MARGIN = 1e3  # past the curvature at either end, where the penalty does everything or nothing
_BEYOND_ANY = 1e30  # l1
_NULL_FIT_ERROR = 1e-9  # the highest l1 is this much higher, so that an inexact pull frees no slope there
_OF_THE_DATA = (*READING_OPTIONS, "weights", "target", "features", "missing", "distributed")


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


class Fits(NamedTuple):
    theta: np.ndarray  # (values, n + 1, k)
    is_short: np.ndarray  # of the answer
    fit_at: Any  # from a value's index to its model


@dataclass(frozen=True)
class Fitter:
    penalty: PenaltyName
    factors: np.ndarray  # that multiply each value: 1, or one for each slope
    arguments: dict[str, Any]  # the other options, apart from those that say what the data is

    def options(self, value: float = 1.0) -> dict[str, Any]:
        return {**self.arguments, self.penalty: value * self.factors}

    def along(self, source: Source, values: np.ndarray, is_fold: bool = False) -> Fits:
        options, order = Options.of(self.options()), np.argsort(-values, kind="stable")
        back, route = np.argsort(order), routes(source.shape, options)[0]
        is_plain = route.form == "compressed" and route.is_automatic and not options.keeps_history
        if is_plain and (self.penalty == "l1" or not options.has_kinks):
            spec, controls = options.parts()
            theta, is_short, fit_at = self._on_a_factor(source, values[order], Plan(spec, route, controls), is_fold)
            return Fits(theta[back], is_short[back], lambda at: fit_at(back[at]))
        if route.solver is by_working_set and self.penalty == "l1" and self._treats_slopes_alike(options):
            theta, is_short = self._on_working_sets(source.data, values[order], options, is_fold)
            return Fits(
                theta[back], is_short[back], lambda at: self._fitted(source, values[at], theta0=theta[back[at]])[0]
            )
        models: list[Model] = []
        for value in values[order]:
            models.append(self._fitted(source, value, theta0=models[-1].theta if models else None)[0])
        theta = np.array([as_columns(models[at].theta) for at in back])
        is_short = np.array([_falls_short(models[at], options, is_fold) for at in back])
        return Fits(theta, is_short, lambda at: models[back[at]])

    def _treats_slopes_alike(self, options: Options) -> bool:
        return options.is_squared and options.bounds is None and not (self.factors.ndim or np.ndim(options.l2))

    def _on_working_sets(self, rows: Rows, values: np.ndarray, options: Options, is_fold: bool) -> tuple[Any, ...]:
        """Falling values. Several share one factor of a few columns, and one read of X that checks the others."""
        n, gradients, found = rows.features, Gradients(rows, options), []
        l1, theta = options.penalty(n, partial(column_spreads, rows)).kinks.l1, np.zeros((n + 1, 1, rows.y.shape[1]))
        for some in np.split(values, range(_MORE_VALUES, len(values), _MORE_VALUES)):
            start, theta, columns, tries = theta[:, -1], theta[:, -1:], np.zeros(0, int), 0
            while True:
                gradient = gradients.at(theta.reshape(n + 1, -1)).reshape(n, *theta.shape[1:])
                pull = (abs(gradient).max(axis=2) - (1 - TIE) * l1 * some).max(axis=1)
                if len(columns) and not (np.delete(pull, columns) > 0).any():
                    break
                used = np.flatnonzero(start[1:].any(axis=1) | theta[1:].any(axis=(1, 2)))
                columns = next_columns(np.union1d(used, columns) if tries > _TRIES else used, pull)
                few = replace(self, arguments={**self.arguments, "theta0": start[np.append(0, columns + 1)]})
                fits = few.along(Source(rows.with_columns(columns)).compressed(), some, is_fold)
                theta, tries = widened(fits.theta.swapaxes(0, 1), columns, n), tries + 1
            found.append((theta.swapaxes(0, 1), fits.is_short))
        return tuple(map(np.concatenate, zip(*found, strict=True)))

    def _on_a_factor(self, source: Source, values: np.ndarray, plan: Plan, is_fold: bool) -> Fits:
        """The values fall. Only those for which the factor isn't enough read the rows again, as `fit` would."""
        rough, factor = (
            (lasso_path if self.penalty == "l1" else ridge_path)(source.whole, values, plan),
            Source.of(source.whole),
        )
        is_sure, theta, is_short = rough.is_near, rough.theta.copy(), np.zeros(len(values), bool)
        if not is_fold:
            with np.errstate(all="ignore"):
                sizes = precondition(source.whole.as_factor(), 0.0, plan.spec.intercept, unexamined_space)
            is_sure = rough.is_sure(sizes, plan.controls.tolerance())

        def fitted(at: int, source: Source) -> tuple[Model, list[Warning]]:
            return self._fitted(source, values[at], jax.tree.map(itemgetter(at), rough.runs))

        finished = {}
        for at in np.flatnonzero(~is_sure).tolist():
            model = None if source.in_memory and source.in_memory.is_small else fitted(at, factor)[0]
            if model is None or (not model.converged and source.again is not None):
                model = finished[at] = fitted(at, source)[0]
            theta[at], is_short[at] = as_columns(model.theta), _falls_short(model, plan.controls, is_fold)
        return Fits(theta, is_short, lambda at: finished.get(at) or reported(*fitted(at, factor)))

    def grid(self, data: Rows | Compressed) -> np.ndarray:
        """From where the penalty does everything down to where it does little."""
        if self.penalty == "l2":
            least, greatest = self._curvatures(data)
            return np.geomspace(greatest * _RIDGE_MARGIN, least / _RIDGE_MARGIN, _VALUES)
        top, rows = self._highest_l1(data), data.used if isinstance(data, Rows) else data.rows
        return np.geomspace(top, top * (_L1_RANGE if rows > data.features else _WIDE_L1_RANGE), _VALUES)

    def further(self, data: Rows | Compressed, grid: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Lower values, while the best one may lie there."""
        lately = scores[-_MORE_VALUES // 2 :]
        is_falling = scores.argmin() == len(grid) - 1 and lately[0] > (1 + _MATTERS) * lately[-1] > _PERFECT * scores[0]
        if self.penalty == "l1" and not is_falling and not self.arguments.get("standardize"):
            spread = column_spreads(data) if isinstance(data, Rows) else np.asarray(data.as_factor().spread)
            reach = np.asarray(spread * reciprocal(self.factors))[
                spread * self.factors > 0
            ]  # a small column comes in late
            is_falling = len(reach) > 0 and grid[-1] > grid[0] * _WIDE_L1_RANGE * reach.min() / reach.max()
        count = _MORE_VALUES if is_falling and len(grid) < _MOST_VALUES else 0
        return grid[-1] * (grid[1] / grid[0]) ** np.arange(1, count + 1)

    def _highest_l1(self, data: Rows | Compressed) -> float:
        """The least at which no penalised slope is pulled away from 0."""
        options = Options.of(self.options())
        theta = self._null_fit(data, options)
        if isinstance(data, Compressed):
            problem, spread = (
                compressed_problem(data.as_factor(), Penalty(), options.intercept),
                data.as_factor().spread,
            )
            if options.intercept:  # it leaves nothing in the row of means
                problem = problem._replace(X=np.asarray(problem.X)[1:], y=problem.y[1:], ones=0 * problem.y[1:, :1])
            gradient = gradient_on_a_factor(theta, problem)[0][1:]
        else:
            gradient, spread = Gradients(data, options).at(theta), column_spreads(data)
        l2, kinks = options.penalty(data.features, lambda: spread)
        pull = kinks._replace(l1=np.zeros_like(kinks.l1)).pull(theta[1:], gradient + l2 * theta[1:])
        ratios = np.divide(pull, kinks.l1, out=np.zeros_like(pull), where=(kinks.l1 > 0) & (theta[1:] == 0))
        margin = _NULL_FIT_ERROR if theta.any() else 0
        return float(ratios.max()) * (1 + margin) if ratios.max() > 0 else 1.0

    def _null_fit(self, data: Rows | Compressed, options: Options) -> np.ndarray:
        """With every penalised slope as near to 0 as it may be. The squared loss needs no intercept for this."""
        if options.is_squared and options.bounds is None and self.factors.all():
            return np.zeros((data.features + 1, data.width - data.features))
        plain = replace(self, arguments={name: value for name, value in self.arguments.items() if name in _PROBLEM})
        return plain.along(Source.of(data), np.array([_BEYOND_ANY])).theta[0].astype(np.float64)

    def _curvatures(self, data: Rows | Compressed) -> tuple[float, float]:
        options = Options.of(self.options())
        if isinstance(data, Compressed):
            return curvature_range(data, options)
        spread = column_spreads(data)  # with no factor, the columns' own variances stand in
        l2 = np.broadcast_to(options.penalty(data.features, lambda: spread).curvature, data.features)
        ratios = column_scale(spread, np.zeros_like(spread))[l2 > 0] ** 2 / l2[l2 > 0]
        if not (options.is_pinball or options.loss == "huber"):
            return float(np.median(ratios)), float(ratios.max())
        # These losses curve as one over the residuals' size, which is y's at most.
        size = np.nan_to_num(typical_deviation(data.y, data.weights), posinf=1)
        return float(np.median(ratios) / size.max()), float(ratios.max() / size.min())

    def _fitted(
        self, source: Source, value: float, descended: Result | None = None, theta0: Any = None
    ) -> tuple[Model, list[Warning]]:
        with opened(
            source.described, None, self.options(value) | ({} if theta0 is None else {"theta0": theta0})
        ) as job:
            job = job._replace(source=source) if source.whole else job
            (spec, controls), found = job.options.parts(), routes(job.source.shape, job.options)
            if descended:
                found = [found[0]._replace(solver=partial(in_the_loop, descended=descended))]
            return outcome(job, solved(job.source, spec, found, controls))


def _falls_short(model: Model, controls: Controls, is_fold: bool) -> bool:
    """A fold is only scored, and what rounding leaves undecided in θ changes no prediction."""
    if model.status == "stalled":
        return not (is_fold and model.error < np.inf)
    return model.status == "max_steps" and bool(controls.tol != 0)


def path(
    X: DataLike | None,
    y: ArrayLike | None = None,
    penalty: PenaltyName = "l1",
    values: ArrayLike | None = None,
    folds: int | str | ArrayLike | None = None,
    **options: Unpack[FitOptions],
) -> Path:
    """Fit at each value of a penalty, starting from the last fit. With `folds`, also score each on rows left out.

    Args:
        X, y: as for `fit`. With the squared loss, the rows are read once.
        penalty: which option to vary. If that option holds a number for each slope, each value multiplies those.
        values: of the penalty. Left out, 100 or more, from where it does everything to where it does little.
        folds: a count, a label for each row, or the name of a column of labels. Each label is a fold.
        options: those of `fit`. `seed` also draws the folds. Left out, `standardize` holds if `values` is left out too.

    >>> path([1, 2, 3, 4], [3, 5, 7, 9], values=[2.5, 1.25, 0]).theta[:, 1]
    array([0., 1., 2.])
    """
    check_names(options, ["penalty", "values", "folds", *DEFAULTS])
    with own_settings():
        standardizes = values is None if options.get("standardize") is None else options["standardize"]
        request = _Call(X, y, penalty, values, folds, chosen({**options, "standardize": standardizes}))
        whole, rows, divided = _read_across_hosts(request) if options.get("distributed") else _read(request)
        fitter, weights = request.fitter(), np.array([fold.own.weight for fold in divided])
        grid = fitter.grid(whole) if values is None else request.checked_values()
        loss = as_loss(Options.of(fitter.options()).loss)
        scores, short = _scores(fitter, divided, grid, loss)
        while values is None and divided and len(more := fitter.further(whole, grid, weights @ scores)):
            more_scores, more_short = _scores(fitter, divided, more, loss)
            grid, scores, short = np.append(grid, more), np.hstack([scores, more_scores]), short + more_short
        fits = fitter.along(Source(rows, whole) if isinstance(whole, Compressed) else Source(whole), grid)
    if short := short + fits.is_short.sum():
        message = (
            f"{short:,} of the path's {len(grid) * (len(divided) + 1):,} fits did not converge; raise tol or max_steps"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Path(
        penalty=penalty,
        values=grid,
        standardized=bool(standardizes),
        theta=fits.theta[..., 0] if fits.theta.shape[-1] == 1 else fits.theta,
        names=(whole.schema or Schema.unnamed(whole.features, 1)).terms,
        folds=[fold.label for fold in divided] or None,
        scores=scores if divided else None,
        fold_weights=weights if divided else None,
        measure="mean squared error" if loss.is_quadratic else "mean loss",
        fit_at=fits.fit_at,
    )


class _Fold(NamedTuple):
    label: Label
    own: Rows | Compressed
    others: Rows | Compressed


class _Call(NamedTuple):
    X: Any
    y: Any
    penalty: PenaltyName
    values: Any
    folds: Any
    arguments: dict[str, Any]

    def fitter(self) -> Fitter:
        check_choice("penalty", self.penalty, get_args(PenaltyName))
        if "resume" in self.arguments:
            raise ValueError("a path can't resume, but `fit` can resume any of its models")
        factors = self.arguments.get(self.penalty)
        if factors is not None and not (np.ndim(factors) and np.any(factors)):
            raise ValueError(f"the path varies {self.penalty}, so leave it out, or give a factor for each slope")
        others = {name: value for name, value in self.arguments.items() if name not in _OF_THE_DATA}
        return Fitter(self.penalty, np.asarray(1.0 if factors is None else factors, np.float64), others)

    def checked_values(self) -> np.ndarray:
        values = np.array(self.values, np.float64)
        if values.ndim != 1 or not len(values) or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError("values must be a sequence of one or more numbers, none of them negative")
        return values

    def open(self) -> tuple[Options, Data]:
        """A column of labels is read as one more feature, with a term for each level but the first."""
        arguments = {**self.arguments, **self.fitter().options()}
        if self.values is not None:
            self.checked_values()
        reading: dict[str, Any] = {"intercept": True}
        if isinstance(self.folds, str) and "features" in arguments:
            reading["features"] = [*(as_names(arguments["features"]) or ()), self.folds]
        options = Options.of(arguments)
        data = as_given(self.X, self.y, Options.of(arguments | reading)).open(access(options).revisited)
        if isinstance(data, Compressed) and self.folds is not None:
            raise ValueError("compressed data can't be divided into folds; pass the rows")
        return options, data

    def divider(self) -> Divider:
        return Divider(self.folds, self.arguments.get("seed", 0))

    def parts(self, options: Options, data: Data) -> Iterator[Folds]:
        if self.folds is None:
            yield from (Folds({"": part}) for part in compressed_parts(data, options.progress))
            return
        assert not isinstance(data, Compressed)
        each, chunks = (in_background, data.watched(options.progress)) if isinstance(data, Stream) else (map, [data])
        yield from each(
            lambda chunk: Folds.of(chunk[0], chunk[1], final_error(options)), self.divider().divided(chunks)
        )


class _Read(NamedTuple):
    whole: Rows | Compressed
    rows: Rows | Stream | None  # behind a compressed whole, if they can be read again
    folds: list[_Fold]


def _read(request: _Call) -> _Read:
    options, data = request.open()
    if not isinstance(data, Rows) or shares_a_factor(Source(data).shape, options):
        found = _from_factors(merged(request.parts(options, data)), request)
        if isinstance(data, Rows):  # the whole's columns leave out any that labels the folds
            return found._replace(rows=data.recoded(found.whole.schema))
        is_rereadable = isinstance(data, Stream) and data.rereadable
        return found._replace(rows=data.in_schema(found.whole.schema)) if is_rereadable else found  # type: ignore[arg-type]
    members: Mapping[Label, np.ndarray] = {}
    if request.folds is not None:
        ((data, members),) = request.divider().divided([data])
    if data.schema and not options.intercept:
        data = data.recoded(data.schema.without_intercept())
    every = np.arange(len(data))
    divided = [_Fold(name, data.lazily(own), data.lazily(np.delete(every, own))) for name, own in members.items()]
    if request.folds is not None:
        check_folds({fold.label: fold.own.weight for fold in divided}, request.divider().count)
    return _Read(data, None, divided)


def _read_across_hosts(request: _Call) -> _Read:
    def parts() -> Iterator[Folds]:
        yield from request.parts(*request.open())

    folds = request.folds if np.ndim(request.folds) == 0 else "labels"
    shared = {"penalty": request.penalty, "values": request.values, "folds": folds}
    return _from_factors(from_every_host(request.X, parts(), request.arguments, Folds, **shared), request)


def _from_factors(folds: Folds, request: _Call) -> _Read:
    options, labels = (
        Options.of(request.fitter().options()),
        sorted(folds.parts, key=lambda label: (isinstance(label, str), label)),
    )
    whole, others = (
        complements([folds.parts[label] for label in labels]) if len(labels) > 1 else (merged(folds.parts.values()), [])
    )
    schema = whole.schema if options.intercept or whole.schema is None else whole.schema.without_intercept()
    require_terms(whole := whole.in_schema(schema))
    if request.folds is None:
        return _Read(whole, None, [])
    check_folds({label: folds.parts[label].weight for label in labels}, request.divider().count)
    pairs = zip(labels, others, strict=True)
    divided = [_Fold(label, folds.parts[label].in_schema(schema), rest.in_schema(schema)) for label, rest in pairs]
    return _Read(whole, None, divided)


def _scores(fitter: Fitter, folds: list[_Fold], values: np.ndarray, loss: Loss) -> tuple[np.ndarray, int]:
    """For each fold and value, and how many of those fits fell short."""

    @own_settings()
    def work(some: Iterable[_Fold]) -> Iterable[tuple[np.ndarray, int]]:
        found = []
        for _, own, others in some:
            theta, is_short, _ = fitter.along(
                Source.of(others.gathered() if isinstance(others, Rows) else others), values, is_fold=True
            )
            found.append((mean_losses(theta, own, loss), is_short.sum()))
        return found

    # Steps on a factor keep one core busy, so the folds share the cores out. Rows are copied a fold at a time.
    shares = in_threads(work, folds) if folds and isinstance(folds[0].others, Compressed) else [work(folds)]
    found = [each for share in shares for each in share]
    return np.array([scores for scores, _ in found]), sum(short for _, short in found)
