"""The one door for data: whatever the user has becomes `Rows`, a `Stream` of them, or stays `Compressed`."""

import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal, TypeAlias, get_args

import jax
from numpy.typing import ArrayLike

from gradfit.data.compressed import Compressed, compress_chunk
from gradfit.data.devices import default_device
from gradfit.data.rows import Rows, as_rows, is_sparse
from gradfit.data.schema import Column, Schema
from gradfit.data.streams import Stream
from gradfit.data.synthetic_data import Synthetic
from gradfit.data.tables import (
    READING_OPTIONS,
    USUAL_READING,
    DecimalMark,
    Lines,
    Reading,
    Table,
    holds_numbers,
    is_series,
    is_table,
    label,
    separate_names,
)
from gradfit.linalg import Value
from gradfit.support.checks import check_choice, lists_its_options
from gradfit.support.jax_settings import in_users_settings, own_settings

Columns: TypeAlias = str | int | Sequence[str | int]
Missing: TypeAlias = Literal["drop", "level", "raise"]
Data: TypeAlias = Rows | Stream | Compressed
DataLike: TypeAlias = ArrayLike | os.PathLike[str] | Iterable[Any] | Compressed | Rows  # what a user may pass as X
ValidationLike: TypeAlias = tuple[Any, ...] | DataLike


@dataclass(frozen=True)
class Given:
    """The arguments that say what the data is."""

    X: Any
    y: Any = None
    weights: Any = None
    target: Columns | None = None
    features: Columns | None = None
    missing: Missing | None = None
    device: Any = None
    intercept: bool = True
    reading: Reading = USUAL_READING
    like: Schema | None = None  # a model's: a table is then read in its columns, by its rules

    def open(self, revisited: bool = False, may_arrive: bool = False, may_reread: bool = False) -> Data:
        """`revisited` asks for rows in memory. With `may_arrive` or `may_reread`, many rows stay a stream."""
        check_choice("missing", self.missing, (None, *get_args(Missing)))
        if isinstance(self.X, Rows):  # checked and named by the estimator
            return replace(self.X, device=self.device)
        if isinstance(self.X, Compressed):
            if revisited:
                raise ValueError("compressed data holds only the squared loss over all rows; pass the rows")
            self._refuse("compressed data", "y", "weights", "target", "features")
            return self.X if self.intercept else self.X.without_intercept()
        if self.is_table:
            stream = Stream(self._table_rows, rereadable=True)
        elif self.y is not None:
            self._refuse("arrays", "target", "features")
            if self.reading != USUAL_READING:
                raise ValueError(f"{', '.join(READING_OPTIONS)} apply only to tables, not to arrays")
            return self._array_rows()
        elif hasattr(self.X, "shape") or is_sparse(self.X) or not isinstance(self.X, Iterable):
            raise ValueError("y is missing: X alone must be a file, a data frame, (X, y) chunks or compressed data")
        else:
            self._refuse("chunks, which carry their own as (X, y, weights)", "weights")
            stream = self._chunk_stream()
        if not revisited:
            whole = stream.whole_if_small()
        elif may_arrive:
            whole = stream.whole_if_moderate() if stream.rereadable else None
        elif stream.rereadable:
            whole = stream.whole_if_small() if may_reread else stream.load()
        else:
            raise ValueError(
                "this needs more than one pass over the rows, and an iterator can be read only once; "
                "pass arrays, a file or a list of chunks"
            )
        return stream if whole is None else whole

    @property
    def is_table(self) -> bool:
        """A series is a frame of one column, except that one of numbers needs no reading."""
        return is_table(self.X) or (is_series(self.X) and self.y is not None and not holds_numbers(self.X))

    def _array_rows(self, first_row: int = 0) -> Rows:
        rows = as_rows(self.X, self.y, self.weights, self.missing, self.device, first_row)
        if is_series(self.X) and (name := label(self.X.name)):
            schema = Schema((Column(name),), tuple(separate_names(self.y, "y", rows.y.shape[1])))
            return replace(rows, schema=schema.checked())
        return rows

    def _table_rows(self) -> Iterator[Rows]:
        source = self.X.to_frame(label(self.X.name) or "x1") if is_series(self.X) else self.X
        target, features, reading, missing = self.target, self.features, self.reading, self.missing or "drop"
        if self.like is not None:
            target, features = self.like.targets if self.y is None else None, [each.name for each in self.like.features]
            levels = tuple(column.name for column in self.like.features if column.kind == "text")
            reading = reading._replace(categorical=levels, exclude=()).for_model(self.like)
            missing = "level" if any(column.missing_is_level for column in self.like.features) else missing
        table = Table(
            source, y=self.y, target=target, features=features, weights=self.weights, missing=missing, reading=reading
        )
        for X, y, weights, schema, omissions, precision in table:
            weights = None if weights is None else weights.reshape(-1, 1)
            rows = Rows(
                X, y, weights, schema=schema, omissions=omissions, device=self.device, given_precision=precision
            )
            yield rows if self.intercept else rows.recoded(schema.without_intercept())

    def _chunk_stream(self) -> Stream:
        if not isinstance(self.X, Synthetic):
            return Stream(self._chunk_rows, rereadable=not isinstance(self.X, Iterator))
        made_there = replace(self, device=self.device or default_device())  # for every pass: each rounds in its own way
        return Stream(made_there._chunk_rows, rereadable=True, total=self.X.rows)

    def _chunk_rows(self) -> Iterator[Rows]:
        is_synthetic = isinstance(self.X, Synthetic)
        may_be_reused = not (is_synthetic or isinstance(self.X, list | tuple))
        seen, columns = 0, None
        for index, chunk in enumerate(self.X.device_chunks(self.device) if is_synthetic else in_users_settings(self.X)):
            parts = (chunk,) if is_table(chunk) else chunk
            try:
                if not (is_table(chunk) or (isinstance(chunk, tuple | list) and len(chunk) in (2, 3))):
                    raise ValueError("with no y, each item of X must be (X, y), (X, y, weights) or a data frame")
                source = replace(self, **dict(zip(("X", "y", "weights"), parts, strict=False)))
                if source.is_table:
                    yield from (rows.copy() for rows in source._table_rows())
                    continue
                rows = source._array_rows(seen)
                columns = columns or (rows.features, rows.y.shape[1])
                if columns != (rows.features, rows.y.shape[1]):
                    raise ValueError(f"X and y have {rows.features} and {rows.y.shape[1]} columns, not {columns}")
            except ValueError as error:
                raise ValueError(f"chunk {index}: {error}") from None
            seen += len(rows) + rows.omissions.rows
            # A reader may refill its buffer while this chunk still waits to be compressed.
            yield rows.copy() if may_be_reused and not all(isinstance(part, jax.Array) for part in parts) else rows

    def _refuse(self, kind: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} does not apply to {kind}")


def compressed_parts(data: Data, progress: bool | None) -> Iterator[Compressed]:
    if isinstance(data, Stream):
        yield from data.compressed_parts(progress)
    else:
        yield data if isinstance(data, Compressed) else compress_chunk(data)


def merged(parts: Iterable[Value]) -> Value:
    parts = iter(parts)
    first = next(parts, None)
    if first is None:
        raise ValueError("there are no rows to fit")
    return reduce(operator.add, parts, first)


@lists_its_options
def compress(
    X: DataLike,
    y: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    *,
    target: Columns | None = None,
    features: Columns | None = None,
    missing: Missing | None = None,
    categorical: Columns | None = None,
    exclude: Columns | None = None,
    na: Columns | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    lines: Lines | None = None,
    decimal: DecimalMark | None = None,
    progress: bool | None = None,
) -> Compressed:
    """Reduce rows to a few that have the same squared-loss cost at every θ. `a + b` merges; `fit(a)` fits.

    What is kept is the means of [X y], and a triangle F such that FᵀF is their covariance.

    Args:
        All are as for `fit`.

    >>> compress([1, 2], [2, 4]) + compress([3], [7])
    Compressed(features=1, rows=3, weight=3.0)
    """
    with own_settings():
        source = Given(
            X, y, weights=weights, target=target, features=features, missing=missing, reading=Reading.of(locals())
        )
        return merged(compressed_parts(source.open(), progress))
