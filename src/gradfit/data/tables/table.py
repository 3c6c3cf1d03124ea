"""A table as batches of numbers: X, y and weights for a fit, or X alone in the terms of a fitted model."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

from gradfit.data.schema import IN_A_FIT, Batch, Column, Omissions, Schema, check_indicators, refuse_unlike_indexes
from gradfit.data.tables.arguments import USUAL_READING, Reading, as_names, is_frame, separate_names
from gradfit.data.tables.cells import MISSING, Cells, Chunk, Parts, Reader, TextCells, label, refuse
from gradfit.data.tables.columns import (
    IntegerWatch,
    as_numbers,
    batch_rows,
    column_names,
    complete_rows,
    data_names,
    listing,
    locate,
    matrix,
    open_readers,
    precision,
    read_columns,
    refusing_sums,
)
from gradfit.data.tables.frames import FrameReader
from gradfit.data.tables.kinds import ColumnNames, detect_kinds, select
from gradfit.data.tables.text import TextFile
from gradfit.errors import MAX_LEVELS, EmptyTableError

Unseen: TypeAlias = Literal["raise", "nan"]


class Table:
    """Files or a frame as `Batch`es. Each iteration reads the source anew."""

    def __init__(
        self,
        source: Any,
        *,
        y: Any = None,
        target: Any = None,
        features: Any = None,
        weights: Any = None,
        missing: str = "drop",
        reading: Reading = USUAL_READING,
    ) -> None:
        if y is not None and target is not None:
            raise ValueError("give either y or target, not both")
        if isinstance(y, str):
            raise ValueError(f"y must hold values; to name a column, write target={y!r}")
        refuse_unlike_indexes(X=source, y=y, weights=weights)
        named_weights = [label(weights)] if np.isscalar(weights) else []
        self._source, self._missing, self._reading = source, missing, reading
        self._request = ColumnNames((as_names(target) or None) if y is None else [], named_weights, as_names(features))
        self._first = next(open_readers(source, self._request.names, reading))
        self._selection = select(self._request, reading, missing, self._first, self._readers())
        self._decimal = {True: ",", False: ".", None: None}[self._first.decimal_comma]
        self._notes: list[str] = []
        # Values given apart from the table, in place of its columns.
        self._y = None if y is None else _as_frame(y, "y")
        self._weights = None if weights is None or named_weights else _as_frame(weights, "weights")

    def __iter__(self) -> Iterator[Batch]:
        columns = self._selection.features
        spellings: dict[str, dict[str, str]] = {column.name: {} for column in columns}
        shown = {c.name: c.notation.in_words for c in columns + self._selection.targets + self._selection.weights}
        readings = tuple(f"Read column {name!r} as the numbers shown, {how}." for name, how in shown.items() if how)
        pending, total, rows = Omissions(columns=self._selection.left_out, readings=readings), Omissions(), 0
        for chunk, features, targets, weights in self._chunks():
            usable, omissions = complete_rows(chunk, features + targets + weights, self._missing)
            if not features:
                raise ValueError(
                    f"{self._first.name} has no column to use as a feature. {' '.join(pending.notes())}".strip()
                )
            omissions, told = omissions + Omissions(readings=self._notes), len(self._notes)
            pending, total, rows = pending + omissions, total + omissions, rows + chunk.rows
            for name, cells in weights:
                if (negative := np.less(cells, 0)).any():
                    raise refuse(chunk, negative, name, f"the weight {cells[np.argmax(negative)]:g} is negative")
            width = len(features + targets + weights)
            for name, cells in features:
                if isinstance(cells, TextCells):
                    is_named = cells.categorical or name in self._selection.categorical
                    _check_levels(chunk, name, cells, is_named, spellings[name])
                    width += len(cells.labels)
            check_indicators(sum(len(levels) - 1 for levels in spellings.values() if levels))
            for part, count in batch_rows(chunk.rows, usable if omissions.rows else None, width):
                w = np.array(weights[0][1][part], float) if weights else None
                picked = [_pick(cells, part, w) for _, cells in features]
                with_levels = tuple(
                    column._replace(levels=tuple(cells.labels)) if isinstance(cells, TextCells) else column
                    for column, cells in zip(columns, picked, strict=True)
                )
                y = matrix([cells[part] for _, cells in targets], count)
                schema = Schema(
                    with_levels, tuple(name for name, _ in targets), self._reading.na, self._decimal
                ).checked()
                X = matrix(picked, count)
                yield Batch(X, y, w, schema=schema, omissions=pending, precision=precision(picked))
                pending = Omissions()
        if not rows:
            raise EmptyTableError(f"{self._first.name} has no rows.")
        if rows == total.rows:
            raise ValueError(f"{self._first.name} has no complete rows. {' '.join(total.notes())}")
        pending += Omissions(readings=self._notes[told:])
        if pending.rows or pending.readings:  # from past the last complete row
            schema = replace(schema, features=tuple(columns))
            X = np.empty((0, len(schema.terms)))
            yield Batch(X, y[:0], None if w is None else w[:0], schema=schema, omissions=pending)

    def _readers(self) -> Iterator[Reader]:
        yield self._first
        yield from open_readers(self._source, self._request.names, self._reading, first=1)

    def _chunks(self) -> Iterator[tuple[Chunk, Parts, Parts, Parts]]:
        """Each chunk with its features, its targets and its weights."""
        inputs, outputs = len(self._selection.features), len(self._selection.targets)
        separate, rows = [frame for frame in (self._y, self._weights) if frame], 0
        watch, separate_watch = IntegerWatch(), IntegerWatch()  # y may have the name of a column
        for reader in self._readers():
            for chunk, parts in self._read(reader, watch):
                start, rows = rows, rows + chunk.rows
                if all(rows <= frame.rows for frame in separate):  # otherwise read on only to count the rows
                    targets = _matching_rows(self._y, start, chunk, separate_watch) or parts[inputs : inputs + outputs]
                    weights = _matching_rows(self._weights, start, chunk, separate_watch) or parts[inputs + outputs :]
                    self._note(reader)
                    yield chunk, parts[:inputs], targets, weights
            self._note(reader)
        for frame in separate:
            if frame.rows != rows:
                raise ValueError(f"{frame.name} has {frame.rows:,} values, but the table has {rows:,} rows")
        watch.refuse_crowded()
        separate_watch.refuse_crowded()

    def _note(self, reader: Reader) -> None:
        self._notes += [note for note in reader.notes if note not in self._notes]

    def _read(self, reader: Reader, watch: IntegerWatch) -> Iterator[tuple[Chunk, Parts]]:
        names, known = column_names(reader), {name.casefold() for name in column_names(self._first)}
        extra = [name for name in data_names(reader) if name.casefold() not in known]
        if self._request.features is None and extra:
            raise ValueError(f"{reader.name} has columns that {self._first.name} lacks: {listing(extra)}")
        features, targets, weights, date_forms, *_ = self._selection
        chunks = read_columns(
            reader, names, features + targets + weights, date_forms, self._reading.missing_words, watch
        )
        return refusing_sums(chunks) if isinstance(reader, TextFile) else chunks


def _as_frame(given: Any, name: str) -> FrameReader:
    """y or weights, given as an array, a series or a frame."""
    values = given.toarray() if hasattr(given, "toarray") else given
    if hasattr(values, "to_frame"):
        values = values.to_frame()
    elif not is_frame(values):
        values = values.astype(float).filled(np.nan) if hasattr(values, "filled") else np.asarray(values)
        values = values[:, None] if values.ndim == 1 else values
    if len(values.shape) != 2 or not values.shape[1] or (name == "weights" and values.shape[1] > 1):
        raise ValueError(f"{name} must have a value for each row, but its shape is {values.shape}")
    frame = FrameReader(values, name)
    frame.header = separate_names(given, name, frame.width)
    return frame


def _matching_rows(frame: FrameReader | None, start: int, chunk: Chunk, watch: IntegerWatch) -> Parts:
    if frame is None:
        return []
    own, parts = frame.chunk(start, chunk.rows), []
    for at, name in enumerate(frame.header or ()):
        values = as_numbers(own.cells(at), chunk, Column(name), MISSING)
        watch.see(name, values, own, at)
        parts.append((name, values))
    return parts


def _check_levels(chunk: Chunk, name: str, cells: TextCells, is_named: bool, spellings: dict[str, str]) -> None:
    """Refuse too many levels, and two that are surely one. `spellings` holds those of earlier chunks."""
    for code, level in enumerate(cells.labels[1:], 1):
        key = level if is_named else unicodedata.normalize("NFKC", level).casefold().rstrip(".")
        if spellings.setdefault(key, level) != level:
            problem = f"{level!r} is also written {spellings[key]!r}{IN_A_FIT}name it in categorical to keep both"
            raise refuse(chunk, cells.codes == code, name, problem)
        if len(spellings) > MAX_LEVELS:
            problem = f"more than {MAX_LEVELS:,} levels{IN_A_FIT}name the column in exclude"
            raise refuse(chunk, cells.codes == code, name, problem)


def _pick(cells: Cells, part: Any, weights: np.ndarray | None) -> Cells:
    """Some rows, with only the levels that have weight among them. The other rows' codes then mean nothing."""
    if not isinstance(cells, TextCells):
        return cells[part]
    codes = cells.codes[part]
    seen = np.bincount(codes, weights) > 0
    return TextCells((np.cumsum(seen) - 1)[codes], [cells.labels[code] for code in np.flatnonzero(seen)])


@contextmanager
def without_advice_for_a_fit() -> Iterator[None]:
    """For a table that a fitted model reads. Those calls don't take the options that such advice names."""
    try:
        yield
    except ValueError as error:
        error.args = (str(error).partition(IN_A_FIT)[0],)
        raise


def read_features(
    source: Any, schema: Schema, reading: Reading = USUAL_READING, unseen: Unseen = "raise"
) -> Iterator[np.ndarray]:
    """X in a fitted model's schema: one row for each row of the source, all NaN where a cell is missing."""
    reading, used = reading.for_model(schema), [column for column in schema.features if column.terms]
    with without_advice_for_a_fit():
        for table in _readers(source, schema, reading):
            names, words = (
                column_names(table) if table.header else _names_by_position(table, schema),
                reading.missing_words,
            )
            dates = [column.name for column in used if column.kind == "date"]
            date_forms = {
                name: found.date_form() for name, found in detect_kinds([table], dates, reading, names).items()
            }
            for chunk, parts in read_columns(table, names, used, date_forms, words):
                usable, _ = complete_rows(chunk, parts, "drop")
                columns = [
                    _in_levels(chunk, column, cells, usable, unseen) if isinstance(cells, TextCells) else cells
                    for column, (_, cells) in zip(used, parts, strict=True)
                ]
                is_lost = ~usable
                for cells in columns:
                    is_lost |= isinstance(cells, TextCells) and cells.codes < 0
                for part, count in batch_rows(chunk.rows, None, len(schema.terms)):
                    X = matrix(
                        [c._replace(codes=c.codes[part]) if isinstance(c, TextCells) else c[part] for c in columns],
                        count,
                    )
                    X[is_lost[part]] = np.nan
                    yield X


def read_as_written(source: Any, name: str, schema: Schema, reading: Reading) -> Iterator[str]:
    """One column's cells, a row for each that `read_features` gives."""
    for table in _readers(source, schema, reading):
        (at,) = locate([name], column_names(table), table)
        for chunk in table.chunks({at: "text"}):
            yield from (cell if isinstance(cell, str) else label(cell) for cell in chunk.stored(at))


def _readers(source: Any, schema: Schema, reading: Reading) -> Iterator[Reader]:
    return open_readers(source, [*(column.name for column in schema.features), *schema.targets], reading)


def _names_by_position(reader: Reader, schema: Schema) -> list[str]:
    """Names for a file without a header, which holds the model's columns in their order."""
    wanted = [column.name for column in schema.features]
    if all(re.fullmatch(r"x[1-9]\d{0,5}", name) for name in wanted):
        least = max((int(name[1:]) for name in wanted), default=0)
        if least <= reader.width <= least + len(schema.targets):
            return [f"x{column + 1}" for column in range(reader.width)]
    if reader.width == len(wanted):
        return wanted
    raise ValueError(f"{reader.name} has {reader.width} columns and no header; the model needs {listing(wanted)}")


def _in_levels(chunk: Chunk, column: Column, cells: TextCells, usable: np.ndarray, unseen: Unseen) -> TextCells:
    labels = ["", *column.levels] if column.keeps_first else list(column.levels)  # the first gets no indicator
    order = {"": 0} | {level: code for code, level in enumerate(labels)}
    codes = np.array([order.get(level, -1) for level in cells.labels])[cells.codes]
    # The fit never saw a level that occurs only in incomplete rows, and they need no prediction.
    if unseen == "raise" and (is_new := (codes < 0) & usable).any():
        level = cells.labels[cells.codes[is_new][0]]
        problem = f"the model has not seen the level {level!r}; it knows {listing(column.levels)}"
        raise refuse(chunk, is_new, column.name, f"{problem}. Set unseen to 'nan' to predict the other rows")
    return TextCells(codes, labels)
