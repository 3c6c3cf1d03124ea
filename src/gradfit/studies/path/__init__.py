"""Fits along a range of penalties, and their cross-validation."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Unpack, get_args

import numpy as np
from numpy.typing import ArrayLike

from gradfit.core.checks import check_choice, check_names
from gradfit.core.jax_settings import own_settings
from gradfit.core.losses import Loss, as_loss
from gradfit.data.blocks import in_threads
from gradfit.data.compressed import Compressed
from gradfit.data.folds import Divider, Folds, Label, check_folds, complements
from gradfit.data.other_rows import mean_losses
from gradfit.data.passes import Source, require_terms
from gradfit.data.rows import Rows
from gradfit.data.schema import Schema
from gradfit.data.sources import Data, DataLike, compressed_parts, merged
from gradfit.data.streams import Stream, in_background
from gradfit.data.tables.arguments import READING_OPTIONS, as_names
from gradfit.errors import ConvergenceWarning
from gradfit.errors import EmptyTableError as EmptyTableError
from gradfit.job import as_given, from_every_host
from gradfit.options import DEFAULTS, Options, chosen
from gradfit.routes import access, final_error, shares_a_factor
from gradfit.studies.keywords import FitOptions
from gradfit.studies.path.fitter import Fitter
from gradfit.studies.path.results import Path, PenaltyName

_OF_THE_DATA = (*READING_OPTIONS, "weights", "target", "features", "missing", "distributed")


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
