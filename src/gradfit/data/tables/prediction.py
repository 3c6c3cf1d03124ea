"""A table's rows in the terms of a fitted model."""

import re
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from gradfit.data.schema import Column, Schema
from gradfit.data.tables.cells import Chunk, Reader, TextCells, label
from gradfit.data.tables.columns import batch_rows, complete_rows, detect_kinds, matrix, read_columns
from gradfit.data.tables.formats import column_names, listing, locate, open_readers
from gradfit.data.tables.kinds import refuse
from gradfit.data.tables.reading import USUAL_READING, Reading

Unseen: TypeAlias = Literal["raise", "nan"]


def read_features(
    source: Any, schema: Schema, reading: Reading = USUAL_READING, unseen: Unseen = "raise"
) -> Iterator[np.ndarray]:
    """X in a fitted model's schema: one row for each row of the source, all NaN where a cell is missing."""
    reading, used = reading._replace(na=schema.na), [column for column in schema.features if column.terms]
    for table in _readers(source, schema, reading):
        names, words = column_names(table) if table.header else _names_by_position(table, schema), reading.missing_words
        dates = [column.name for column in used if column.kind == "date"]
        date_forms = {name: found.date_form() for name, found in detect_kinds([table], dates, words, names).items()}
        for chunk, parts in read_columns(table, names, used, date_forms, words):
            usable, _ = complete_rows(chunk, parts, "drop")
            columns = [
                _in_levels(chunk, column, cells, usable, unseen) if isinstance(cells, TextCells) else cells
                for column, (_, cells) in zip(used, parts, strict=True)
            ]
            is_lost = np.zeros(chunk.rows, bool) if usable is None else ~usable
            for cells in columns:
                is_lost |= isinstance(cells, TextCells) and cells.codes < 0
            for part, count in batch_rows(chunk.rows, None, len(schema.terms)):
                X = matrix(
                    [c._replace(codes=c.codes[part]) if isinstance(c, TextCells) else c[part] for c in columns], count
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


def _in_levels(chunk: Chunk, column: Column, cells: TextCells, usable: np.ndarray | None, unseen: Unseen) -> TextCells:
    labels = ["", *column.levels] if column.keeps_first else list(column.levels)  # the first gets no indicator
    order = {"": 0} | {level: code for code, level in enumerate(labels)}
    codes = np.array([order.get(level, -1) for level in cells.labels])[cells.codes]
    # The fit never saw a level that occurs only in incomplete rows, and they need no prediction.
    if unseen == "raise" and (is_new := codes < 0 if usable is None else (codes < 0) & usable).any():
        level = cells.labels[cells.codes[is_new][0]]
        problem = f"the model has not seen the level {level!r}; it knows {listing(column.levels)}"
        raise refuse(chunk, is_new, column.name, f"{problem}. Set unseen to 'nan' to predict the other rows")
    return TextCells(codes, labels)
