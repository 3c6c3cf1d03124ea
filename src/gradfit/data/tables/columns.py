"""The steps from a table's columns to a matrix, shared by fitting and prediction."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradfit.data.schema import Column, Omissions
from gradfit.data.tables.cells import BATCH_VALUES, Cells, Chunk, Parts, Reader, TextCells
from gradfit.data.tables.formats import column_names, locate
from gradfit.data.tables.integers import IntegerWatch
from gradfit.data.tables.kinds import KindDetector, as_levels, as_numbers, refuse


def detect_kinds(
    readers: Iterable[Reader], wanted: list[str], missing_words: Collection[str], names: list[str] | None = None
) -> dict[str, KindDetector]:
    """Read on until every column's kind is known: seldom past the first chunk."""
    detectors = {name: KindDetector(name, missing_words) for name in wanted}
    for reader in readers if wanted else ():
        unknown = dict(zip(locate(wanted, names or column_names(reader), reader), wanted, strict=True))
        for chunk in reader.chunks(dict.fromkeys(unknown, "text")):
            unknown = {at: name for at, name in unknown.items() if not (chunk.rows and detectors[name].see(chunk, at))}
            if not unknown:
                return detectors
        wanted = list(unknown.values())
    return detectors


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
    kinds = {at: "text" if any(column.notation) else column.kind for at, column in found.items()}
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
            if watch and not isinstance(cells, TextCells):
                watch.see(name, cells, chunk, at)
            parts.append((name, cells))
        yield chunk, parts


def complete_rows(chunk: Chunk, parts: Parts, missing: str) -> tuple[np.ndarray | None, Omissions]:
    """Which rows have every cell; None if all do."""
    gaps: dict[tuple[str, int], np.ndarray] = {}
    for name, cells in parts:
        present = cells.codes > 0 if isinstance(cells, TextCells) else np.isfinite(cells)
        if present.all():
            continue
        if not isinstance(cells, TextCells) and (infinite := np.isinf(cells)).any():
            raise refuse(
                chunk, infinite, name, f"{cells[infinite][0]} is not a finite number; correct it, or list it in na"
            )
        if missing == "raise":
            raise refuse(chunk, ~present, name, "the value is missing; fill it in, or set missing to 'drop'")
        gaps[name, len(gaps)] = ~present
    if not gaps:
        return None, Omissions()
    dropped = np.any(list(gaps.values()), axis=0)
    return ~dropped, Omissions(int(dropped.sum()), {name: int(gap.sum()) for (name, _), gap in gaps.items()})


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
    finest = float(np.finfo(float).eps)
    each = [
        max(float(np.finfo(cells.dtype).eps), finest)
        if isinstance(cells, np.ndarray) and cells.dtype.kind == "f"
        else finest
        for cells in columns
    ]
    return np.repeat(each, _widths(columns)) if max(each) > finest else finest


def _widths(columns: list[Cells]) -> list[int]:
    return [len(cells.labels[1:]) if isinstance(cells, TextCells) else 1 for cells in columns]
