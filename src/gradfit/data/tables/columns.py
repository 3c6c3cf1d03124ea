"""The steps from a source to a matrix: open it, find its columns by name, convert and check their cells."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradfit.data.schema import EXACT, IN_A_FIT, Column, Omissions
from gradfit.data.tables.arguments import Reading, is_frame, is_path
from gradfit.data.tables.cells import (
    BATCH_VALUES,
    DOUBTFUL,
    Cells,
    Chunk,
    Parts,
    Reader,
    TextCells,
    days,
    is_doubtful,
    label,
    lowered,
    number,
    refuse,
    shown_number,
    shown_parts,
)
from gradfit.data.tables.frames import FrameReader, NpyFile, ParquetFile
from gradfit.data.tables.text import TextFile
from gradfit.errors import CROWDED, are_crowded

_LISTED_NAMES = 50  # a message that listed more would bury its point
WAYS_PAST = "name the column in categorical to take it as levels, or in exclude to leave it out"
MISSING_LEVEL = "NA"
_PARQUET = (".parquet", ".pq")
_HEAD_ROWS = 100  # which stand for all in telling a row of sums from chance
_LEAST_TERMS = 6  # a sum of fewer may be chance
_SUM_ROUNDING = 1e-3  # cells are saved as they are shown


def open_readers(source: Any, names: Collection[str], reading: Reading, first: int = 0) -> Iterator[Reader]:
    """Each file in turn from the `first`, or the frame. `names` are expected in a header, which helps to find it."""
    given = [] if is_frame(source) else [source] if is_path(source) else source
    paths = [path for each in given for path in _files(os.path.expanduser(os.fsdecode(each)))]
    if reading.lines and (not paths or any(path.lower().endswith((*_PARQUET, ".npy")) for path in paths)):
        raise ValueError("lines applies only to text files and workbooks")
    if is_frame(source) and not first:
        yield FrameReader(source, decimal_comma=reading.has_decimal_commas())
    for path in paths[first:]:
        if path.lower().endswith(_PARQUET):
            yield ParquetFile(path, reading.has_decimal_commas())
        elif path.lower().endswith(".npy"):
            yield NpyFile(path)
        else:
            yield TextFile(path, names, reading, one_of_many=len(paths) > 2)


def _files(path: str) -> list[str]:
    """A folder stands for its Parquet files, as Spark writes them. A pipe won't do: a file is read more than once."""
    if os.path.isfile(path):
        return [path]
    if not os.path.isdir(path):
        raise ValueError(f"{path} is not a regular file" if os.path.exists(path) else f"no such file: {path}")
    parts = [os.path.join(path, name) for name in sorted(os.listdir(path)) if not name.startswith(("_", "."))]
    if not parts or not all(os.path.isfile(part) and part.lower().endswith(_PARQUET) for part in parts):
        raise ValueError(f"{path} is not a regular file, nor a folder of nothing but Parquet files; list the files")
    return parts


def column_names(reader: Reader) -> list[str]:
    if reader.header is None:
        return [*(f"x{column}" for column in range(1, reader.width)), "y"]
    return [name or f"Unnamed: {column}" for column, name in enumerate(reader.header)]


def data_names(reader: Reader) -> list[str]:
    """The columns that count without being asked for by name."""
    return [name for column, name in enumerate(column_names(reader)) if column not in reader.index]


def locate(wanted: Iterable[Any], names: Sequence[str], reader: Reader) -> list[int]:
    """The positions of columns. Letter case counts only where it tells two of them apart."""
    exact, caseless = defaultdict(list), defaultdict(list)
    for column, name in enumerate(names):
        exact[name].append(column)
        caseless[name.casefold()].append(column)
    found: dict[int, str] = {}
    for name in map(label, wanted):
        matches = exact[name] or caseless[name.casefold()]
        if not matches:
            raise ValueError(f"{reader.name} has no column {name!r}; its columns are {listing(names)}")
        if len(matches) > 1:
            raise ValueError(f"{reader.name} has {len(matches)} columns named {name!r}; rename all but one")
        if matches[0] in found:
            raise ValueError(f"column {names[matches[0]]!r} of {reader.name} is asked for twice")
        found[matches[0]] = name
    return list(found)


def listing(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:_LISTED_NAMES]))
    return listed if len(names) <= _LISTED_NAMES else f"{listed} and {len(names) - _LISTED_NAMES:,} more"


class IntegerWatch:
    """Finds integers so large and so close together that float64 would round their differences away.

    It judges each column as a whole, since one chunk of a sorted column may be narrow where the column isn't.
    """

    def __init__(self) -> None:
        self._ends: dict[str, tuple[float, float]] = {}
        self._integers: dict[str, set[int]] = defaultdict(set)

    def see(self, name: str, values: np.ndarray, chunk: Chunk, column: int) -> None:
        if name in self._ends and not are_crowded(*self._ends[name]):
            return
        low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        if np.isnan(low):
            return
        ends = (low, high, *self._ends.get(name, ()))
        self._ends[name] = min(ends), max(ends)
        if are_crowded(*self._ends[name]) and len(self._integers[name]) < 2:  # one value alone has no differences
            texts = {str(cell).strip() for cell in chunk.stored(column)}
            self._integers[name].update(int(text) for text in texts if re.fullmatch(r"[-+]?\d+", text))

    def refuse_crowded(self) -> None:
        for name, integers in self._integers.items():
            if len(integers) > 1 and are_crowded(*self._ends[name]):
                raise ValueError(f"column {name!r} {CROWDED}{IN_A_FIT}name it in exclude")


def read_columns(
    reader: Reader,
    names: list[str],
    columns: Sequence[Column],
    date_forms: dict[str, str],
    missing_words: Collection[str],
    watch: IntegerWatch | None = None,
) -> Iterator[tuple[Chunk, Parts]]:
    """Each chunk of a file or a frame, with the name and the converted cells of these columns.

    A fit passes a `watch`. Without one the rows are for a prediction, and their numbers may lack the column's unit.
    """
    found = dict(zip(locate((column.name for column in columns), names, reader), columns, strict=True))
    kinds = {at: "shown" if any(column.notation) else column.kind for at, column in found.items()}
    for chunk in reader.chunks(kinds or {0: "text"}):
        if not chunk.rows:
            continue
        parts: Parts = []
        for at, column in found.items():
            name, cells = column.name, chunk.cells(at)
            if column.kind == "text":
                cells = as_levels(cells, column, missing_words)
            else:
                cells = as_numbers(cells, chunk, column, missing_words, date_forms.get(name), may_lack_unit=not watch)
                if watch:
                    watch.see(name, cells, chunk, at)
            parts.append((name, cells))
        yield chunk, parts


def as_numbers(
    cells: Cells,
    chunk: Chunk,
    column: Column,
    missing_words: Collection[str],
    date_form: str | None = None,
    may_lack_unit: bool = False,
) -> np.ndarray:
    """NaN where a cell is missing. With a date form, days since 1970."""
    if isinstance(cells, TextCells):
        values = _parsed(cells, chunk, column, lowered(missing_words), date_form, may_lack_unit)
    elif (cells.dtype.kind == "M") != bool(date_form) and (present := cells == cells).any():
        raise refuse(chunk, present, column.name, f"{cells[present][0]} is not a {'date' if date_form else 'number'}")
    else:
        values = (cells - np.datetime64(0, "s")) / np.timedelta64(1, "D") if cells.dtype.kind == "M" else cells
    codes = [code for code in map(number, missing_words) if code is not None and code == code]  # such as -999
    return np.where(np.isin(values, codes), np.nan, values) if codes and not date_form else values


def _parsed(
    cells: TextCells, chunk: Chunk, column: Column, missing: frozenset[str], date_form: str | None, may_lack_unit: bool
) -> np.ndarray:
    def parse(text: str) -> float | None:
        if date_form:
            found = days(text, date_form)
        elif any(column.notation):
            found = shown_number(label(text), column.notation, cells.decimal_comma, may_lack_unit)
        else:
            found = number(text, cells.decimal_comma)
        if found is None and not date_form and cells.decimal_comma is not None:  # the other mark parts thousands
            notation = column.notation._replace(thousands="." if cells.decimal_comma else ",")
            found = shown_number(label(text), notation, cells.decimal_comma, may_lack_unit)
        return math.nan if found is None and label(text).lower() in missing else found

    values = [*map(parse, cells.labels)]
    if None not in values:
        return np.array(values, float)[cells.codes]
    faulty = np.array([value is None for value in values])[cells.codes]
    text = label(cells.labels[cells.codes[np.argmax(faulty)]])[:60]
    if date_form:
        problem = "is not a date like the others"
    elif is_doubtful(text) and (shown_parts(text) or ())[::2] == column.notation[:2]:
        problem = DOUBTFUL
    elif shown_parts(text):
        problem = "is not written like the column's other numbers, in its unit, thousands separator or decimal mark"
    else:
        problem = "is not a number"
    raise refuse(
        chunk, faulty, column.name, f"{text!r} {problem}{chunk.way_out}{IN_A_FIT}list it in na, or {WAYS_PAST}"
    )


def as_levels(cells: Cells, column: Column, missing_words: Collection[str]) -> TextCells:
    """With labels distinct and in order, and the missing cell's label first.

    A word is never missing if the column is known to have it as a level, or if the user's type says that it is one.
    """
    is_typed = isinstance(cells, TextCells) and cells.categorical
    if not isinstance(cells, TextCells):
        values, codes = np.unique(cells, return_inverse=True)
        cells = TextCells(codes, values.tolist(), categorical=True)
    known, missing = set(column.levels), set() if is_typed else set(missing_words)

    blank = MISSING_LEVEL if column.missing_is_level and (not known or MISSING_LEVEL in known) else ""

    def level(text: str) -> str:
        if text in known:
            return text
        plain = text if is_typed else re.sub(r"^(-?\d+)\.0+$", r"\1", text)
        return blank if not text or missing & {text, plain} else plain

    texts = [level(label(text)) for text in cells.labels]
    order = {text: code for code, text in enumerate(["", *column.in_order(set(texts) - {""})])}
    return TextCells(np.array([order[text] for text in texts])[cells.codes], list(order), cells.categorical)


def complete_rows(chunk: Chunk, parts: Parts, missing: str) -> tuple[np.ndarray, Omissions]:
    """Which rows have every cell."""
    usable, gaps = np.ones(chunk.rows, bool), {}
    for name, cells in parts:
        present = cells.codes > 0 if isinstance(cells, TextCells) else np.isfinite(cells)
        if present.all():
            continue
        if not isinstance(cells, TextCells) and (infinite := np.isinf(cells)).any():
            raise refuse(chunk, infinite, name, f"{cells[infinite][0]} is not a finite number{IN_A_FIT}list it in na")
        if missing == "raise":
            raise refuse(chunk, ~present, name, "the value is missing; set missing to 'drop' or 'level'")
        usable &= present
        gaps[name] = int((~present).sum())
    return usable, Omissions(chunk.rows - int(np.count_nonzero(usable)), gaps)


def batch_rows(rows: int, usable: np.ndarray | None, width: int) -> Iterator[tuple[Any, int]]:
    """The usable rows in equal parts that each make a batch: their index and their number."""
    kept = None if usable is None else np.flatnonzero(usable)
    rows = rows if kept is None else len(kept)
    step = max(1, math.ceil(rows / max(1, round(rows * width / BATCH_VALUES))))
    for start in range(0, rows, step):
        part = slice(start, start + step)
        yield part if kept is None else kept[part], min(step, rows - start)


def matrix(columns: list[Cells], rows: int) -> np.ndarray:
    widths = _widths(columns)
    matrix, start = np.empty((rows, sum(widths)), order="F"), 0
    for cells, width in zip(columns, widths, strict=True):
        if isinstance(cells, TextCells):
            np.equal(np.arange(1, width + 1)[:, None], cells.codes, out=matrix.T[start : start + width])
        else:
            matrix[:, start] = cells
        start += width
    return matrix


def precision(columns: list[Cells]) -> Any:
    """The relative rounding that the columns of their `matrix` came with; one number if it is float64's in all."""
    each = [
        max(float(np.finfo(cells.dtype).eps), EXACT)
        if isinstance(cells, np.ndarray) and cells.dtype.kind == "f"
        else EXACT
        for cells in columns
    ]
    return np.repeat(each, _widths(columns)) if max(each) > EXACT else EXACT


def _widths(columns: list[Cells]) -> list[int]:
    return [len(cells.labels[1:]) if isinstance(cells, TextCells) else 1 for cells in columns]


def refusing_sums(chunks: Iterator[tuple[Chunk, Parts]]) -> Iterator[tuple[Chunk, Parts]]:
    """Pass a file's chunks on, and raise at the end if most of the last row's numbers are their columns' sums.

    A spreadsheet's row of totals would pass for data and outweigh the rest.
    """
    sums = np.zeros(())
    head: list[np.ndarray] = []
    tail: list[np.ndarray] = []
    for chunk, parts in chunks:
        columns = [cells for _, cells in parts if isinstance(cells, np.ndarray)]
        with np.errstate(all="ignore"):
            sums = sums + [np.nansum(cells) if np.isnan(total := cells.sum()) else total for cells in columns]
        head += list(np.transpose([cells[: _HEAD_ROWS - len(head)] for cells in columns]))
        tail = [*tail, *np.transpose([cells[-2:] for cells in columns])][-2:]
        yield chunk, parts
    if len(tail) < 2:
        return
    (previous, last), above = tail, np.nan_to_num(head[:-1])
    if np.isnan(last).any() or any(isinstance(cells, TextCells) and not cells.codes[-1] for _, cells in parts):
        return  # an incomplete row isn't fitted anyway
    with np.errstate(all="ignore"):
        is_sum = np.isclose(sums - last, last, rtol=_SUM_ROUNDING, atol=0)
        # A last value may equal the sum by chance where the others are few, where they cancel, or where each doubles.
        is_sum &= np.count_nonzero(above, axis=0) >= _LEAST_TERMS
        is_sum &= (abs(last) > abs(above).max(axis=0)) & ~np.isclose(2 * previous, last, rtol=0.01, atol=0)
    if is_sum.sum() >= max(2, len(last) / 2):
        raise ValueError(
            f"{chunk.place(chunk.rows - 1)} holds the sums of the rows above; "
            "if it is a row of totals, end the table above it with lines; if it is data, move it up"
        )
