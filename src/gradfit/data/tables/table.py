"""A table as batches of X, y and weights."""

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradfit.data.schema import Batch, Column, Omissions, Schema
from gradfit.data.tables.cells import Cells, Chunk, Source, Words, label, number
from gradfit.data.tables.columns import Parts, batch_rows, complete_rows, matrix, read_columns, survey_columns
from gradfit.data.tables.formats import column_names, is_frame, listing, locate, open_sources
from gradfit.data.tables.frames import Frame
from gradfit.data.tables.kinds import as_numbers, refuse
from gradfit.errors import EmptyTableError
from gradfit.limits import MAX_LEVELS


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
    ) -> None:
        if missing not in ("drop", "raise"):
            raise ValueError(f"missing must be 'drop' or 'raise', not {missing!r}")
        if y is not None and target is not None:
            raise ValueError("give either y or target, not both")
        if isinstance(y, str):
            raise ValueError(f"y must hold values; to name a column, write target={y!r}")
        self._source, self._missing = source, missing
        weight_names = _names(weights) if np.isscalar(weights) else []
        self._hints = _names(target) + weight_names + _names(features)
        self._first = first = next(open_sources(source, self._hints))
        names = column_names(first)
        targets = [] if y is not None else _names(target) or [_default_target(first, names)]
        chosen = [names[column] for column in locate(targets + weight_names + _names(features), names, first)]
        outputs = chosen[: len(targets + weight_names)]
        inputs = [name for name in names if name not in outputs] if features is None else chosen[len(outputs) :]
        self._all_names = {name.casefold() for name in names} if features is None else None

        surveys = survey_columns(self._sources(), inputs + outputs)
        for name in outputs:
            if surveys[name].kind == "text" and surveys[name].has_no_numbers:
                raise ValueError(f"column {name!r} is text, but a target or weights must be numbers")
        reasons = {name: surveys[name].why_useless() for name in inputs if features is None}
        self._left_out = {name: reason for name, reason in reasons.items() if reason}
        self._features = [Column(name, surveys[name].kind or "number") for name in inputs if not reasons.get(name)]
        if any(column.name == "intercept" and column.kind != "text" for column in self._features):
            raise ValueError("column 'intercept' has the name of the constant term; rename it or leave it out")
        self._columns = self._features + [
            Column(name, "date" if surveys[name].kind == "date" else "number") for name in outputs
        ]
        self._date_forms = {c.name: surveys[c.name].date_form() for c in self._columns if c.kind == "date"}

        # Values given beside the table become its last columns.
        given = (("y", y), ("weights", None if weight_names else weights))
        self._beside = [_beside(values, name, source) for name, values in given if values is not None]
        self._targets = tuple(outputs[: len(targets)] or self._beside[0].header or ())
        self._weighted = weights is not None
        self._weights_first = bool(y is not None and weight_names)

    def _sources(self) -> Iterator[Source]:
        yield self._first
        if isinstance(self._source, list | tuple):
            yield from open_sources(self._source[1:], self._hints)

    def __iter__(self) -> Iterator[Batch]:
        spellings: dict[str, dict[str, str]] = {column.name: {} for column in self._features}
        pending, total, rows = Omissions(columns=self._left_out), Omissions(), 0
        for chunk, parts in self._chunks():
            rows += chunk.rows
            usable, omissions = complete_rows(chunk, parts, self._missing)
            pending, total = pending + omissions, total + omissions
            columns = [cells for _, cells in parts]
            inputs, outputs = columns[: len(self._features)], columns[len(self._features) :]
            weights = None
            if self._weighted:
                name, weights = parts[len(inputs) if self._weights_first else -1]
                del outputs[0 if self._weights_first else -1]
                if (negative := np.less(weights, 0)).any():
                    raise refuse(chunk, negative, name, f"the weight {weights[np.argmax(negative)]:g} is negative")
            width = len(columns)
            for (name, cells), _ in zip(parts, inputs, strict=False):
                if isinstance(cells, Words):
                    _check_levels(chunk, name, cells, spellings[name])
                    width += len(cells.labels)
            for part, count in batch_rows(chunk.rows, usable, width):
                picked = [_pick(cells, part) for cells in inputs]
                features = tuple(
                    column._replace(levels=tuple(cells.labels)) if isinstance(cells, Words) else column
                    for column, cells in zip(self._features, picked, strict=True)
                )
                X, y = matrix(picked, count), matrix([_pick(cells, part) for cells in outputs], count)
                w = None if weights is None else np.array(weights[part], float)
                yield (batch := Batch(X, y, w, Schema(features, self._targets), pending))
                pending = Omissions()
        if not rows:
            raise EmptyTableError(f"{self._first.name} has no rows.")
        if rows == total.rows:
            raise ValueError(f"{self._first.name} has no complete rows. {' '.join(total.notes())}")
        if pending.rows:
            schema = Schema(tuple(self._features), self._targets)
            w = np.empty(0) if self._weighted else None
            yield Batch(np.empty((0, len(schema.terms))), batch.y[:0], w, schema, pending)

    def _chunks(self) -> Iterator[tuple[Chunk, Parts]]:
        """The columns in use: features, then those named as targets and weights, then those given beside."""
        rows = 0
        for source in self._sources():
            names = column_names(source)
            if extra := [name for name in names if self._all_names and name.casefold() not in self._all_names]:
                raise ValueError(f"{source.name} has columns that {self._first.name} lacks: {listing(extra)}")
            for chunk, parts in read_columns(source, names, self._columns, self._date_forms):
                start, rows = rows, rows + chunk.rows
                if any(frame.rows < rows for frame in self._beside):
                    continue  # only to count the rows, for the message below
                for frame in self._beside:
                    cells = frame.chunk(start, chunk.rows).cells
                    parts += [(n, as_numbers(cells(at), chunk, n)) for at, n in enumerate(frame.header or ())]
                yield chunk, parts
        for frame in self._beside:
            if frame.rows != rows:
                raise ValueError(f"{frame.name} has {frame.rows:,} values, but the table has {rows:,} rows")


def _names(given: Any) -> list[str]:
    return [] if given is None else [label(name) for name in ([given] if np.isscalar(given) else given)]


def _default_target(source: Source, names: list[str]) -> str:
    named = [name for name in names if name != "Unnamed: 0"]
    # A number among two names may mean a faulty row of data, and no header at all.
    two_columns = named == ["0", "1"] or (len(named) == 2 and all(number(name) is None for name in named))
    if two_columns or (source.header is None and source.width > 1):
        return names[-1]
    raise ValueError(f"name the target, one of the columns of {source.name}: {listing(names)}")


def _beside(values: Any, name: str, source: Any) -> Frame:
    """y or weights, given as an array, a series or a frame."""
    index, rows = (getattr(data, "index", None) if hasattr(data, "iloc") else None for data in (values, source))
    if index is not None and rows is not None and not index.equals(rows) and set(index) == set(rows):
        raise ValueError(f"{name} has the frame's index in another order; align it, or pass {name}.to_numpy()")
    if hasattr(values, "to_frame"):
        values = values.to_frame(label(values.name) or name)
    elif not is_frame(values):
        values = values.astype(float).filled(np.nan) if hasattr(values, "filled") else np.asarray(values)
        values = values[:, None] if values.ndim == 1 else values
    if len(values.shape) != 2 or not values.shape[1] or (name == "weights" and values.shape[1] > 1):
        raise ValueError(f"{name} must have a value for each row, but its shape is {values.shape}")
    frame = Frame(values, name)
    frame.header = frame.header or ([name] if frame.width == 1 else [f"y{at + 1}" for at in range(frame.width)])
    return frame


def _check_levels(chunk: Chunk, name: str, cells: Words, spellings: dict[str, str]) -> None:
    """Refuse too many levels, and two that are surely one. `spellings` holds those of earlier chunks."""
    for code, level in enumerate(cells.labels[1:], 1):
        key = level if cells.categorical else unicodedata.normalize("NFKC", level).casefold().rstrip(".")
        if spellings.setdefault(key, level) != level:
            problem = f"{level!r} is also written {spellings[key]!r}; use one spelling, or names that differ more"
            raise refuse(chunk, cells.codes == code, name, problem)
        if len(spellings) > MAX_LEVELS:
            problem = f"more than {MAX_LEVELS:,} levels; leave the column out by naming the features"
            raise refuse(chunk, cells.codes == code, name, problem)


def _pick(cells: Cells, part: Any) -> Cells:
    """Some rows, with only the levels that they hold."""
    if not isinstance(cells, Words):
        return cells[part]
    codes = cells.codes[part]
    seen = np.bincount(codes) > 0
    return Words((np.cumsum(seen) - 1)[codes], [cells.labels[code] for code in np.flatnonzero(seen)])
