"""Arrays from the user, checked. They are never changed, and large ones are neither copied nor moved."""

import math
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.data.devices import cpu_devices, is_in_host_memory, placed_like, take_rows
from gradfit.data.schema import Omissions, Schema, refuse_unlike_indexes
from gradfit.linalg import EPS, Array, as_columns
from gradfit.support.checks import check_shapes, refuse_crowded_integers, without_a_copy
from gradfit.support.programs import compiled

_SMALL_VALUES = 5_000  # a pass over these in doubled precision costs about as much as a fit's fixed overhead
_LEAST_WEIGHT, _MOST_WEIGHT = 1e-3, 1e15  # totals in this range leave room for the data, even in float32
_SCAN_VALUES = 2**20  # looked at together, so that the mask of bad values stays small


class Weighting(NamedTuple):
    """All that is asked of the weights apart from a pass. On a device, each question would be a wait."""

    total: float
    positive: int
    least: float
    most: float
    heaviest_row: int


def _weighting(weights: Array) -> tuple[Any, ...]:
    return weights.sum(dtype=np.float64), (weights > 0).sum(), weights.min(), weights.max(), weights.argmax()


class Chosen(NamedTuple):
    """Some rows of a host array. A pass copies them a block at a time, in its threads."""

    values: np.ndarray
    places: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.places), self.values.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def block(self, span: slice) -> np.ndarray:
        places = self.places[span]  # `take` lets other threads run, but would first copy any other layout whole
        return self.values.take(places, axis=0, mode="clip") if self.values.flags.c_contiguous else self.values[places]


@dataclass(frozen=True)
class Rows:
    """X, y and weights of any real dtype. Finding non-finite values is left to the first pass over them."""

    X: Any  # (m, n): NumPy, JAX or SciPy CSR
    y: Array  # (m, k)
    weights: Array | None = None  # (m, 1)
    schema: Schema | None = None
    omissions: Omissions = field(default_factory=Omissions)
    device: Any = None  # where the work on them is done; None for where they lie
    first_row: int = 0  # their place in a stream, for messages
    given_precision: Any = EPS  # the relative rounding that X had before it took its dtype, in all or by column

    def __len__(self) -> int:
        return self.X.shape[0]

    @property
    def features(self) -> int:
        return self.X.shape[1]

    @property
    def width(self) -> int:
        """The columns of [X y]."""
        return self.X.shape[1] + self.y.shape[1]

    @property
    def values(self) -> int:
        return len(self) * self.width

    @property
    def is_tall(self) -> bool:
        """Whether there are rows enough to determine every parameter."""
        return self.used > self.features

    @property
    def is_small(self) -> bool:
        return self.values <= _SMALL_VALUES

    @property
    def on_host(self) -> bool:
        return not isinstance(self.X, jax.Array) and (self.device is None or self.device in cpu_devices())

    @property
    def column_precision(self) -> Any:
        """The relative rounding that X came with, in all or by column. It is never finer than float64's."""
        dtype = self.X.dtype
        if dtype.itemsize < 8 and dtype.kind in "fV":
            return np.maximum(float(jax.numpy.finfo(dtype).eps), self.given_precision)
        return self.given_precision

    @property
    def precision(self) -> float:
        """That of the finest column."""
        precision = self.column_precision
        return float(precision.min() if isinstance(precision, np.ndarray) else precision)

    @cached_property
    def weighting(self) -> Weighting:
        if self.weights is None or not len(self):
            return Weighting(total=float(len(self)), positive=len(self), least=1.0, most=1.0, heaviest_row=0)
        weights = self.weights
        found = jax.device_get(compiled(_weighting)(weights)) if isinstance(weights, jax.Array) else _weighting(weights)
        return Weighting(*(value.item() for value in found))

    @property
    def weight(self) -> float:
        return self.weighting.total

    @property
    def used(self) -> int:
        """A row of zero weight is as good as absent."""
        return self.weighting.positive

    def block(self, start: int, stop: int, step: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Some rows as dense NumPy arrays. Only host arrays take a step."""
        if isinstance(self.X, jax.Array) and not len(self):
            return jax.device_get((self.X, self.y, self.weights))
        if isinstance(self.X, jax.Array):
            return jax.device_get(self.on_device(start, min(stop, len(self))))
        span = slice(start, stop, step)
        weights = None if self.weights is None else _host_rows(self.weights, span)
        return _host_rows(self.X, span), _host_rows(self.y, span), weights

    def part(self, start: int, stop: int) -> "Rows":
        """Some rows, dense and on the host. What was left out of all of them counts against the first part."""
        X, y, weights = self.block(start, stop)
        omissions = Omissions() if start else self.omissions
        return replace(self, X=X, y=y, weights=weights, omissions=omissions, first_row=self.first_row + start)

    def lazily(self, places: np.ndarray) -> "Rows":
        """These rows, for passes alone until they are `gathered`."""
        X = Chosen(self.X, places) if isinstance(self.X, np.ndarray) and self.on_host else _indexable(self.X)[places]
        y, weights = jax.tree.map(lambda values: _indexable(values)[places], (self.y, self.weights))
        return replace(self, X=X, y=y, weights=weights, omissions=Omissions())

    def thinned(self, count: int) -> "Rows":
        """About this many, evenly spaced, dense and on the host."""
        step = len(self) // count | 1  # an odd one falls in with fewer patterns
        if isinstance(self.X, jax.Array):
            X, y, weights = self.lazily(np.arange(0, len(self), step)).block(0, len(self))
        else:
            X, y, weights = self.block(0, len(self), step)
        return replace(self, X=X, y=y, weights=weights, device=None)

    def gathered(self) -> "Rows":
        return replace(self, X=self.X.block(slice(None))) if isinstance(self.X, Chosen) else self

    def with_columns(self, columns: np.ndarray) -> "Rows":
        """Of X, by position or by a mask. They lose their names."""
        precision = self.given_precision[columns] if np.ndim(self.given_precision) else self.given_precision
        return replace(self, X=_indexable(self.X)[:, columns], schema=None, given_precision=precision)

    def on_device(self, start: int, stop: int, device: Any = None) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        weights = None if self.weights is None else take_rows(self.weights, start, stop, device)
        return take_rows(self.X, start, stop, device), take_rows(self.y, start, stop, device), weights

    def with_weights_in_range(self) -> "Rows":
        """Only their ratios matter to a mean, and very large or small ones could take its sums out of range."""
        if self.weights is None or not self.weight or _LEAST_WEIGHT < self.weight < _MOST_WEIGHT:
            return self
        return self.reweighted(-math.frexp(self.weight)[1])

    def reweighted(self, exponent: int) -> "Rows":
        """With each weight times 2^exponent, which changes none of its digits."""
        assert self.weights is not None
        half = exponent // 2  # 2^exponent itself may be out of range
        return replace(self, weights=self.weights.astype(np.float64) * 2.0**half * 2.0 ** (exponent - half))

    def copy(self) -> "Rows":
        weights = None if self.weights is None else self.weights.copy()
        return replace(self, X=self.X.copy(), y=self.y.copy(), weights=weights)

    def recoded(self, schema: Schema | None) -> "Rows":
        if self.schema is None or schema is None or schema == self.schema:
            return self
        precision = self.schema.recode_precision(self.column_precision, schema)
        return replace(self, X=self.schema.recode(self.X, schema), schema=schema, given_precision=precision)

    def require_finite(self) -> None:
        for name, values in (("X", self.X), ("y", self.y)):
            _require_finite(name, values, self.first_row)


def _indexable(values: Any) -> Any:
    return placed_like(values, values) if isinstance(values, jax.Array) else values


def as_rows(X: Any, y: Any, weights: Any, missing: str | None, device: Any = None, first_row: int = 0) -> Rows:
    refuse_unlike_indexes(X=X, y=y, weights=weights)
    X, y = as_numbers("X", X), as_numbers("y", y.toarray() if is_sparse(y) else y)
    weights = None if weights is None else as_numbers("weights", weights)
    check_shapes(X, y, weights)
    if isinstance(X, jax.Array) and X.size + y.size <= _SMALL_VALUES:  # one wait would outweigh the whole fit
        X = jax.device_get(X)
    place: Any = partial(placed_like, X) if isinstance(X, jax.Array) else np.asarray
    y, weights = place(y), None if weights is None else place(weights)
    rows = Rows(X, y, weights, device=device, first_row=first_row)
    if missing in ("drop", "level"):
        rows = _without_missing(rows)
    if rows.weights is not None and not (rows.weighting.least >= 0 and math.isfinite(rows.weight)):
        values = np.asarray(rows.weights)[:, 0]
        row = int(np.argmax(~np.isfinite(values) | (values < 0)))
        raise ValueError(f"weights must be finite and not negative, but row {first_row + row} has {values[row]}")
    return rows


def refuse_tracers(*values: Any) -> None:
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise ValueError("this can't run under jit, vmap or grad; gradfit.descend can")


def is_sparse(values: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # nothing can be sparse before it is imported
    return not isinstance(values, np.ndarray) and sparse is not None and sparse.issparse(values)


def as_numbers(name: str, values: Any) -> Any:
    """Any container of real numbers as a two-dimensional array."""
    if type(values) is np.ndarray and values.dtype == np.float64:  # the usual case, at a tenth of the checks
        return as_columns(values)
    refuse_tracers(values)
    values = without_a_copy(values)
    if is_sparse(values):
        values = sys.modules["scipy.sparse"].csr_array(as_columns(values))
        if not values.has_canonical_format:
            values = values.copy()
            values.sum_duplicates()
    elif not _is_on_devices(values):
        values = _as_numpy(name, values)
    if values.dtype.kind == "c":
        raise ValueError(f"{name} holds complex numbers, which can't be fitted")
    return as_columns(values)


def _is_on_devices(values: Any) -> bool:
    """An array on one CPU device is host memory, where BLAS is faster than XLA."""
    if not isinstance(values, jax.Array):
        return False
    if not values.is_fully_addressable:
        raise ValueError("an array spans several processes; give each its own rows, with distributed=True")
    return not is_in_host_memory(values)


def _as_numpy(name: str, values: Any) -> np.ndarray:
    try:
        if "numpy.ma" in sys.modules and np.ma.is_masked(values):
            values = values.astype(np.float64).filled(np.nan)
        array = np.asarray(values)
        if array.dtype.kind in "mM":  # as in tables, time counts in days
            array = (array - np.zeros((), array.dtype)) / np.timedelta64(1, "D")
        elif array.dtype.kind in "OSUT" or array.dtype == np.longdouble != np.float64:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.names:
        raise ValueError(f"{name} is a structured array; make it a data frame or a plain array")
    refuse_crowded_integers(name, array)
    return array


def _host_rows(values: Any, span: slice) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values[span]
    if isinstance(values, Chosen):
        return values.block(span)
    if isinstance(values, jax.Array):
        return np.asarray(take_rows(values, span.start, min(span.stop, len(values))))
    return values[span].toarray()


def _require_finite(name: str, values: Any, first_row: int, allow_nan: bool = False) -> None:
    step = values.shape[0] if is_sparse(values) else max(_SCAN_VALUES // max(values.shape[1], 1), 1)
    for start in range(0, values.shape[0], max(step, 1)):
        block: Any = values.tocoo() if is_sparse(values) else _host_rows(values, slice(start, start + step))
        entries = block.data if is_sparse(values) else block
        is_bad = np.isinf(entries) if allow_nan else ~np.isfinite(entries)
        if is_bad.any():
            at = np.unravel_index(is_bad.argmax(), is_bad.shape)
            row, column = (block.row[at], block.col[at]) if is_sparse(values) else at
            where = f"row {first_row + start + row}"
            if values.shape[1] > 1:
                where += f", column {column}"
            if np.isnan(entries[at]):
                raise ValueError(f"{name} has NaN at {where}; missing='drop' leaves such rows out")
            raise ValueError(f"{name} has an infinite value at {where}")


def _without_missing(rows: Rows) -> Rows:
    cells, is_missing = {}, np.zeros(len(rows), bool)
    for name, values in (("X", rows.X), ("y", rows.y), ("weights", rows.weights)):
        if values is not None:
            is_on_device = isinstance(values, jax.Array)
            if not is_on_device or compiled(_has_infinity)(values):
                _require_finite(name, values, rows.first_row, allow_nan=True)
            lacks, count = jax.device_get(compiled(_missing)(values)) if is_on_device else _missing(values)
            is_missing, cells[name] = is_missing | lacks, int(count)
    if not is_missing.any():
        return rows
    kept = np.flatnonzero(~is_missing)
    omissions = Omissions(int(is_missing.sum()), {name: count for name, count in cells.items() if count})
    return replace(rows.lazily(kept).gathered(), omissions=omissions)


def _has_infinity(values: Array) -> jax.Array:
    return jax.numpy.isinf(values).any()


def _missing(values: Any) -> tuple[Any, Any]:
    """Which rows lack a value, and how many values are missing."""
    counts = (values != values).sum(axis=1)
    return counts > 0, counts.sum()
