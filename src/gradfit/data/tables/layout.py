"""Where the table lies in a text file: its separator, header and decimal mark."""

import csv
import math
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gradfit.data.tables.cells import MISSING, label, lowered, number
from gradfit.data.tables.notation import has_symbol

LINE_BYTES = 2**22  # the longest row
_NUMBER_BYTES = 50  # more than any number takes, so that the cell with the first comma is seen whole
_SAMPLE_BYTES = 100_000  # thousands of cells, which is vote enough on the decimal mark
_MISSING = lowered(MISSING)
_cell_limit = threading.Lock()


@contextmanager
def long_cells() -> Iterator[None]:
    """The csv module's limit on a cell is global, so it is raised only while we read, one thread at a time."""
    with _cell_limit:
        users_limit = csv.field_size_limit(max(LINE_BYTES, csv.field_size_limit()))
        try:
            yield
        finally:
            csv.field_size_limit(users_limit)


class Layout(NamedTuple):
    separator: str
    header: list[str] | None
    width: int  # columns
    fields: int  # of a usual row: one more than `width` after a trailing separator
    skip: int  # lines above the first row of data
    has_row_names: bool


def split(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """A csv.reader for these lines. Read it within `long_cells`."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


@long_cells()
def find_layout(lines: list[str], names: Collection[str]) -> Layout:
    """Judge by a file's first lines. A row that holds one of `names` above numbers is the header."""
    separator = max("\t;|, ", key=lambda separator: _fitness(lines, separator))
    if separator == "\t" and not _fitness(lines, "\t")[2] and _fitness(lines, " ")[3] == len(_rows(lines, " ")):
        separator = " "  # a tab among spaces, which frees no number by itself
    if _fitness(lines, separator) == (False, False, 0, 0):
        separator = ";"  # one column, whose commas may be decimal
    rows = _rows(lines, separator)
    if not rows:
        raise ValueError("the file is empty")
    fields = _usual_length(rows)
    full = [row for row in rows.values() if len(row) == fields]
    numeric = [
        column
        for column, cells in enumerate(zip(*full, strict=True))
        if (count := sum(map(_is_number, cells))) and count >= sum(map(_is_word, cells[1:]))
    ]
    wanted = {name.casefold() for name in names}

    best, header, skip = (False, False, -1), None, 0
    for line, row in rows.items():
        above_numbers = [row[column] for column in numeric if column < len(row)]
        filled = sum(map(bool, row))
        named = any(cell.casefold() in wanted for cell in above_numbers or row)
        # Names may be whole numbers, such as years; a word among fractions is a fault in a row of data.
        fractions = sum(_is_number(cell) and not cell.isdigit() for cell in above_numbers)
        worded = not numeric or sum(map(_is_word, above_numbers)) > fractions
        # pandas writes 0,1,2,3 or ,0,1 for columns without names.
        least, labels = (4, row) if row[0] else (2, row[1:])
        counted = filled >= least and labels == [*map(str, range(filled))]
        rank = (named, len(row) == fields, sum(map(_is_word, row)))
        if (named or worded or counted) and (any(row[1:]) or fields == 1 or named) and rank > best:
            best, header, skip = rank, row, line
        if not worded and len(row) == fields and 2 * filled > fields and any(map(_is_number, above_numbers)):
            break  # the first row of data, or a header of numbers
    if header is None:
        skip = 0
        for line, row in rows.items():  # a title above bare numbers
            if any(map(_is_number, row)):
                break
            skip = line
    elif header[0] == "#" and len(header) > fields:  # as numpy.savetxt writes it
        header = header[1:]
    has_row_names = bool(header) and _has_row_names(lines, rows, skip, fields)
    if header and has_row_names:
        header = ["", *header]
    width = len(header) if header else fields
    table = [row for line, row in rows.items() if line >= skip]
    while width > 1 and not any(any(row[width - 1 :]) for row in table):
        width -= 1
    return Layout(
        separator,
        header=header and header[:width],
        width=width,
        fields=max(width, fields),
        skip=skip,
        has_row_names=has_row_names,
    )


def has_decimal_commas(block: bytes, separator: str) -> bool | None:
    """None while no cell shows which mark the file uses. 1,234 shows nothing."""
    if separator == ",":
        return False if re.search(rb"\d\.\d", block[:_SAMPLE_BYTES]) else None
    if b"," not in block:
        return None
    start = max(0, block.find(b",") - _NUMBER_BYTES)
    cells = re.split(rb'[\s"%s]+' % re.escape(separator).encode(), block[start : start + _SAMPLE_BYTES])
    commas, points = (
        sum(bool(re.fullmatch(rb"[-+]?(?![1-9]\d{0,2}.\d{3}$)\d*%s\d+([eE][-+]?\d+)?" % mark, cell)) for cell in cells)
        for mark in (b",", rb"\.")
    )
    return commas > points if commas or points else None


def _has_row_names(lines: list[str], rows: dict[int, list[str]], header_line: int, fields: int) -> bool:
    """R's write.table gives them no name in the header, which is then one cell short."""
    below = [row for line, row in rows.items() if line > header_line]
    if len(rows[header_line]) != fields - 1 or not all(len(row) == fields for row in below[:-1]):
        return False
    names = [row[0] for row in below]
    are_names = lines[header_line - 1].startswith('"') or names == [str(at + 1) for at in range(len(names))]
    return are_names and len(set(names)) == len(names) and any(row[-1] for row in below)


def _rows(lines: list[str], separator: str) -> dict[int, list[str]]:
    """The rows that aren't blank, by the number of their last line."""
    reader = split(lines, separator)
    rows = ((reader.line_num, [label(cell) for cell in row]) for row in reader)
    return {line: row for line, row in rows if any(row)}


def _usual_length(rows: dict[int, list[str]]) -> int:
    lengths = Counter(map(len, rows.values()))
    return max(lengths, key=lambda length: (lengths[length] * length**0.5, length))  # short titles count less


def _fitness(lines: list[str], separator: str) -> tuple[bool, bool, int, int]:
    """The right separator splits most rows alike, and sets the most numbers free. Spaces come last."""
    rows = _rows(lines, separator) if any(separator in line for line in lines) else {}
    length = _usual_length(rows) if rows else 0
    alike = [row for row in rows.values() if len(row) == length]
    numbers = sum(_is_number(cell) for row in alike[-10:] for cell in row)
    if length < 2 or (separator == " " and not numbers):
        return False, False, 0, 0
    return 2 * len(alike) > len(rows), separator != " ", numbers, len(alike)


def _value(cell: str) -> float | None:
    if cell.lower() in _MISSING:
        return math.nan
    plain = number(cell, decimal_comma="," in cell[1:-1] and "." not in cell)
    return 0.0 if plain is None and has_symbol(cell) else plain  # only whether it is a number matters here


def _is_number(cell: str) -> bool:
    return (value := _value(cell)) is not None and not math.isnan(value)


def _is_word(cell: str) -> bool:
    return _value(cell) is None
