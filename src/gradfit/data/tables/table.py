"""From a table's columns to the matrices of a regression."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradfit.data.schema import Batch, Column, Omissions, Schema
from gradfit.data.tables.cells import BATCH_VALUES, Cells, Chunk, Source, Words, label, number
from gradfit.data.tables.formats import column_names, is_frame, listing, locate, open_sources
from gradfit.data.tables.frames import Frame
from gradfit.data.tables.kinds import Survey, as_levels, as_numbers, refuse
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
        inputs = (
            [name for name in names if name not in outputs] if features is None else chosen[len(outputs) :]
        )
        self._all_names = {name.casefold() for name in names} if features is None else None

        surveys = _survey(self._sources(), inputs + outputs)
        reasons = {name: surveys[name].why_useless() for name in inputs if features is None}
        self._left_out = {name: reason for name, reason in reasons.items() if reason}
        self._features = [
            Column(name, surveys[name].kind or "number") for name in inputs if not reasons.get(name)
        ]
        if any(column.name == "intercept" and column.kind != "text" for column in self._features):
            raise ValueError(
                "column 'intercept' has the name of the constant term; rename it or leave it out"
            )
        self._columns = self._features + [
            Column(name, "date" if surveys[name].kind == "date" else "number") for name in outputs
        ]
        self._date_forms = {c.name: surveys[c.name].date_form() for c in self._columns if c.kind == "date"}

        # Values given beside the table become its last columns; `_order` puts weights after targets.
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
            usable, omissions = _complete_rows(chunk, parts, self._missing)
            pending, total = pending + omissions, total + omissions
            columns = [cells for _, cells in parts]
            inputs, outputs = columns[: len(self._features)], columns[len(self._features) :]
            weights = None
            if self._weighted:
                name, weights = parts[len(inputs) if self._weights_first else -1]
                del outputs[0 if self._weights_first else -1]
                if (negative := np.less(weights, 0)).any():
                    raise refuse(
                        chunk, negative, name, f"the weight {weights[np.argmax(negative)]} is negative"
                    )
            width = len(columns)
            for (name, cells), _ in zip(parts, inputs, strict=False):
                if isinstance(cells, Words):
                    _check_levels(chunk, name, cells, spellings[name])
                    width += len(cells.labels)
            for part, count in _parts(chunk.rows, usable, width):
                picked = [_pick(cells, part) for cells in inputs]
                features = tuple(
                    column._replace(levels=tuple(cells.labels)) if isinstance(cells, Words) else column
                    for column, cells in zip(self._features, picked, strict=True)
                )
                X, y = _matrix(picked, count), _matrix([_pick(cells, part) for cells in outputs], count)
                w = None if weights is None else np.array(weights[part], float)
                yield (batch := Batch(X, y, w, Schema(features, self._targets), pending))
                pending = Omissions()
        if rows == total.rows:
            raise ValueError(
                f"{self._first.name} has no {'complete ' * bool(rows)}rows. {' '.join(total.notes())}".strip()
            )
        if pending.rows:
            schema = Schema(tuple(self._features), self._targets)
            w = np.empty(0) if self._weighted else None
            yield Batch(np.empty((0, len(schema.terms))), batch.y[:0], w, schema, pending)

    def _chunks(self) -> Iterator[tuple[Chunk, list[tuple[str, Any]]]]:
        """Each chunk, with the name and the converted cells of every column in use."""
        rows = 0
        for source in self._sources():
            names = column_names(source)
            if self._all_names and (
                extra := [name for name in names if name.casefold() not in self._all_names]
            ):
                raise ValueError(
                    f"{source.name} has columns that {self._first.name} lacks: {listing(extra)}; name the features"
                )
            for chunk, parts in _read(source, names, self._columns, self._date_forms):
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


def read_features(source: Any, schema: Schema) -> Iterator[np.ndarray]:
    """X in a fitted model's schema: one row for each row of the source, all NaN where a cell is missing."""
    wanted = [column.name for column in schema.features]
    for table in open_sources(source, [*wanted, *schema.targets]):
        names = column_names(table) if table.header else _names_by_position(table, schema)
        dates = [column.name for column in schema.features if column.kind == "date"]
        date_forms = {name: survey.date_form() for name, survey in _survey([table], dates, names).items()}
        for chunk, parts in _read(table, names, schema.features, date_forms):
            usable, _ = _complete_rows(chunk, parts, "drop")
            columns = [
                _in_levels(chunk, column, cells) if isinstance(cells, Words) else cells
                for column, (_, cells) in zip(schema.features, parts, strict=True)
            ]
            for part, count in _parts(chunk.rows, None, len(schema.terms)):
                X = _matrix(
                    [c._replace(codes=c.codes[part]) if isinstance(c, Words) else c[part] for c in columns],
                    count,
                )
                if usable is not None:
                    X[~usable[part]] = np.nan
                yield X


def _names(given: Any) -> list[str]:
    return [] if given is None else [label(name) for name in ([given] if np.isscalar(given) else given)]


def _default_target(source: Source, names: list[str]) -> str:
    named = [name for name in names if name != "Unnamed: 0"]
    if source.header is None or (
        len(named) == 2 and all(number(name) is None or name.isdigit() for name in named)
    ):
        return names[-1]
    raise ValueError(f"name the target, one of the columns of {source.name}: {listing(names)}")


def _names_by_position(source: Source, schema: Schema) -> list[str]:
    """Names for a file without a header, which holds the model's columns in their order."""
    wanted = [column.name for column in schema.features]
    if all(re.fullmatch(r"x[1-9]\d{0,5}", name) for name in wanted):
        least = max((int(name[1:]) for name in wanted), default=0)
        if least <= source.width <= least + len(schema.targets):
            return [f"x{column + 1}" for column in range(source.width)]
    if source.width == len(wanted):
        return wanted
    raise ValueError(
        f"{source.name} has {source.width} columns and no header; the model needs {listing(wanted)}"
    )


def _beside(values: Any, name: str, source: Any) -> Frame:
    """y or weights, given as an array, a series or a frame."""
    if hasattr(values, "iloc") and hasattr(source, "iloc") and not values.index.equals(source.index):
        if values.index.sort_values().equals(source.index.sort_values()):
            raise ValueError(
                f"{name} has the frame's index in another order; align it, or pass {name}.to_numpy()"
            )
    if hasattr(values, "to_frame"):
        values = values.to_frame(label(values.name) or name)
    elif not is_frame(values):
        values = np.asarray(values)
        values = values[:, None] if values.ndim == 1 else values
    if len(values.shape) != 2 or not values.shape[1] or (name == "weights" and values.shape[1] > 1):
        raise ValueError(f"{name} must have a value for each row, but its shape is {values.shape}")
    frame = Frame(values, name)
    frame.header = frame.header or (
        [name] if frame.width == 1 else [f"y{at + 1}" for at in range(frame.width)]
    )
    return frame


def _survey(
    sources: Iterable[Source], wanted: list[str], names: list[str] | None = None
) -> dict[str, Survey]:
    """Read on until every column's kind is known: seldom past the first chunk."""
    surveys = {name: Survey(name) for name in wanted}
    for source in sources if wanted else ():
        unknown = dict(zip(locate(wanted, names or column_names(source), source), wanted, strict=True))
        for chunk in source.chunks(list(unknown), ()):
            unknown = {
                at: name for at, name in unknown.items() if not (chunk.rows and surveys[name].see(chunk, at))
            }
            if not unknown:
                return surveys
        wanted = list(unknown.values())
    return surveys


def _read(
    source: Source, names: list[str], columns: Sequence[Column], date_forms: dict[str, str]
) -> Iterator[tuple[Chunk, list[tuple[str, Any]]]]:
    found = dict(zip(locate((column.name for column in columns), names, source), columns, strict=True))
    for chunk in source.chunks(found or [0], {at for at, column in found.items() if column.kind == "number"}):
        if chunk.rows:
            yield (
                chunk,
                [
                    (
                        name,
                        as_levels(chunk.cells(at))
                        if kind == "text"
                        else as_numbers(chunk.cells(at), chunk, name, date_forms.get(name)),
                    )
                    for at, (name, kind, _) in found.items()
                ],
            )


def _complete_rows(
    chunk: Chunk, parts: list[tuple[str, Any]], missing: str
) -> tuple[np.ndarray | None, Omissions]:
    """Which rows have every cell; None if all do."""
    gaps = {}
    for name, cells in parts:
        present = cells.codes > 0 if isinstance(cells, Words) else np.isfinite(cells)
        if present.all():
            continue
        if not isinstance(cells, Words) and (infinite := np.isinf(cells)).any():
            raise refuse(chunk, infinite, name, f"{cells[infinite][0]} is not a finite number")
        if missing == "raise":
            raise refuse(chunk, ~present, name, "the value is missing; fill it in, or set missing to 'drop'")
        gaps[name, len(gaps)] = ~present
    if not gaps:
        return None, Omissions()
    dropped = np.any(list(gaps.values()), axis=0)
    return ~dropped, Omissions(int(dropped.sum()), {name: int(gap.sum()) for (name, _), gap in gaps.items()})


def _check_levels(chunk: Chunk, name: str, cells: Words, spellings: dict[str, str]) -> None:
    """Refuse too many levels, and two that are surely one. `spellings` holds those of earlier chunks."""
    for code, level in enumerate(cells.labels[1:], 1):
        key = level if cells.categorical else unicodedata.normalize("NFKC", level).casefold().rstrip(".")
        if spellings.setdefault(key, level) != level:
            problem = (
                f"{level!r} is also written {spellings[key]!r}; use one spelling, or names that differ more"
            )
            raise refuse(chunk, cells.codes == code, name, problem)
        if len(spellings) > MAX_LEVELS:
            raise ValueError(
                f"text column {name!r} has more than {MAX_LEVELS:,} levels; leave it out by naming the features"
            )


def _in_levels(chunk: Chunk, column: Column, cells: Words) -> Words:
    order = {"": 0} | {level: code for code, level in enumerate(column.levels)}
    codes = np.array([order.get(level, -1) for level in cells.labels])[cells.codes]
    if (unseen := codes < 0).any():
        level = cells.labels[cells.codes[unseen][0]]
        raise refuse(
            chunk,
            unseen,
            column.name,
            f"the model has not seen the level {level!r}; it knows {listing(column.levels)}",
        )
    return Words(codes, list(column.levels))


def _parts(rows: int, usable: np.ndarray | None, width: int) -> Iterator[tuple[Any, int]]:
    """The usable rows in equal parts that each make a batch: their index and their number."""
    kept = None if usable is None else np.flatnonzero(usable)
    rows = rows if kept is None else len(kept)
    step = max(1, math.ceil(rows / max(1, round(rows * width / BATCH_VALUES))))
    for start in range(0, rows, step):
        part = slice(start, start + step)
        yield part if kept is None else kept[part], min(step, rows - start)


def _pick(cells: Cells, part: Any) -> Cells:
    """Some rows, with only the levels that they hold."""
    if not isinstance(cells, Words):
        return cells[part]
    codes = cells.codes[part]
    seen = np.bincount(codes) > 0
    return Words((np.cumsum(seen) - 1)[codes], [cells.labels[code] for code in np.flatnonzero(seen)])


def _matrix(columns: list[Cells], rows: int) -> np.ndarray:
    widths = [len(cells.labels) - 1 if isinstance(cells, Words) else 1 for cells in columns]
    matrix, start = np.empty((rows, sum(widths)), order="F"), 0
    for cells, width in zip(columns, widths, strict=True):
        if isinstance(cells, Words):
            np.equal(np.arange(1, width + 1)[:, None], cells.codes, out=matrix.T[start : start + width])
        else:
            matrix[:, start] = cells
        start += width
    return matrix
