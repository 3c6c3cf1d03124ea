"""Delimited text: where the table lies in the file, and its rows in blocks.

polars reads large, regular blocks. The csv module reads the rest: it needs no import time, and knows
the line of each fault.
"""

import codecs
import csv
import gzip
import math
import os
import re
import threading
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader, BytesIO, StringIO, TextIOWrapper
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from gradfit.data.tables.arguments import Reading
from gradfit.data.tables.cells import (
    DOUBTFUL,
    MISSING,
    Chunk,
    Reader,
    has_symbol,
    is_doubtful,
    label,
    lowered,
    number,
    refuse,
    shown_parts,
    text_cells,
)
from gradfit.data.tables.frames import polars_cells
from gradfit.data.tables.workbooks import sheet_as_csv
from gradfit.support.output import counted

SMALL_BYTES = 2**20  # the csv module reads this much in about the time it takes to import polars
FIRST_BYTES = 2**18  # below SMALL_BYTES, so that learning the columns needs no polars
BLOCK_BYTES = 2**24  # enough to keep polars' threads busy
HEAD_LINES = 60  # room for a title and notes, and for enough rows below them to show the layout
_TOTALS_LINE = rb'(?im)^[ ",;|\t]*((?:grand )?totals?|sum):?[ "]*[,;|\t].*\d'
_TAIL_BYTES = 100_000  # searched for the same label higher up, which would make it a level
_LINE_BYTES = 2**22  # the longest row
_NUMBER_BYTES = 50  # more than any number takes, so that the cell with the first comma is seen whole
_SAMPLE_BYTES = 100_000  # thousands of cells, which is vote enough on the decimal mark
_DOUBTFUL_POINT = re.compile(rb"\.\d{3}(?!\d)")
_WAY_OUT = "; if the table ends above this, say where with lines"
_MISSING = lowered(MISSING)
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_cell_limit = threading.Lock()


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module's limit on a cell is global, so it is raised only while we read, one thread at a time."""
    with _cell_limit:
        users_limit = csv.field_size_limit(max(_LINE_BYTES, csv.field_size_limit()))
        try:
            yield
        finally:
            csv.field_size_limit(users_limit)


class TextFile(Reader):
    def __init__(self, path: str, names: Collection[str], reading: Reading, one_of_many: bool = False) -> None:
        self.name, self._small = path, 0 if one_of_many else SMALL_BYTES
        self._sheet = sheet_as_csv(path, reading.sheet) if path.lower().endswith(_WORKBOOKS) else None
        self._encoding = reading.encoding if self._sheet is None else None
        self._missing, self._reading = lowered(reading.missing_words), reading
        first, self._last_line = reading.lines or (None, None)
        self._first_line = first or 1
        self.decimal_comma, self.notes = reading.has_decimal_commas(), ()
        blocks = (block for block, _ in self._blocks())
        top = next(blocks, b"")
        if len(top) < FIRST_BYTES // 2:  # it may have ended early, above a long quoted cell
            top += next(blocks, b"")
        head = top.split(b"\n", HEAD_LINES)[:HEAD_LINES]
        lines = list(self._lines(b"\n".join(head), self._first_line))
        try:
            self.separator, self.header, self.width, self.fields, self.skip, has_row_names = _find_layout(lines, names)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}: {error}") from None
        self.index: Collection[int] = (0,) if has_row_names else ()
        rows = [row for line, row in _read_rows(lines, self.separator).items() if line > self.skip]
        self._starts_with_numbers = 2 * sum(_is_number(row[0]) for row in rows) > len(rows)
        self._note("above", _read_rows(lines[: self.skip], self.separator).values(), spare=bool(self.header))

    def chunks(self, kinds: Mapping[int, str]) -> Iterator[Chunk]:
        line, shown = self._first_line, None
        for block, is_last in self._blocks():
            if line < self._first_line + self.skip:
                *above, block = block.split(b"\n", self._first_line + self.skip - line)
                line += len(above)
            if is_last:
                block = self._without_notes(block)
            if shown is None:
                shown = _has_decimal_commas(block, self.separator)
            shows_only_points = shown is None and _vote_on_the_mark(block, self.separator, b".") is False
            self.decimal_comma = decimal_comma = self._reading.has_decimal_commas(False if shows_only_points else shown)
            if decimal_comma is None and self.separator != ",":
                self._refuse_doubtful_points(block, line, kinds)
            chunk = self._read_fast(block, line, kinds, decimal_comma) if len(block) > self._small else None
            yield chunk or self._read_carefully(block, line, decimal_comma)
            line += chunk.rows if chunk else block.count(b"\n")

    def _refuse_doubtful_points(self, block: bytes, line: int, kinds: Mapping[int, str]) -> None:
        """1.150 is over a thousand in much of the world. Semicolons suggest so, and so does an 850 in its column."""
        if not (found := _DOUBTFUL_POINT.search(block)):
            return
        start = _last_row_end(block[: max(found.start() - _SAMPLE_BYTES, 0)])
        sample = block[start : _last_row_end(block[: found.end() + _SAMPLE_BYTES]) or None]
        chunk = self._read_carefully(sample, line + block.count(b"\n", 0, start), None)
        for column in (column for column, kind in kinds.items() if kind in ("number", "shown")):
            cells = [label(cell) for cell in chunk.stored(column)]
            faulty = np.array(["." in cell and is_doubtful(cell) for cell in cells])
            is_mixed = any("." not in cell and _is_number(cell) for cell in cells)
            if faulty.any() and (is_mixed or (self.separator == ";" and self.fields > 1)):
                name = self.header[column] if self.header else f"x{column + 1}"
                raise refuse(chunk, faulty, name, f"{cells[faulty.argmax()]!r} {DOUBTFUL}")

    def _without_notes(self, last_block: bytes) -> bytes:
        """Lines of words at the end of the file, that are set off from the table or could be no row of it."""
        tail = last_block.rsplit(b"\n", HEAD_LINES)[-HEAD_LINES:]
        rows = _read_rows([line.decode(errors="replace") + "\n" for line in tail], self.separator)
        end = None
        for line, (first, *others) in reversed(rows.items()):
            has_numbers = any(map(_is_number, others)) and not self._starts_with_numbers
            if not _is_word(first) or has_numbers or shown_parts(first):
                break
            if self._begins_notes(first, others, is_set_off=line > 1 and line - 1 not in rows):
                end = line
        if end is None:
            _refuse_labelled_totals(self.name, last_block)
            return last_block
        self._note("below", [row for line, row in rows.items() if line >= end])
        table = last_block[: len(last_block) - len(b"\n".join(tail[end - 1 :]))].rstrip(b"\r\n")
        _refuse_labelled_totals(self.name, table)
        return table and table + b"\n"

    def _begins_notes(self, word: str, others: list[str], is_set_off: bool) -> bool:
        """Of a line that starts with a word. Where rows do too, it takes more to tell it from one."""
        is_prose = " " in word or ":" in word
        if is_prose and len(others) + 1 not in (self.width, self.fields):
            return True
        if self._starts_with_numbers:
            return is_set_off or (is_prose and bool(others) and not any(others))
        return is_set_off and self.fields > 1 and (is_prose or not others)

    def _note(self, where: str, rows: Iterable[list[str]], spare: bool = False) -> None:
        """With `spare`, the last of these rows is the header."""
        if rows := list(rows)[: -1 if spare else None]:
            start = " ".join(filter(None, rows[0]))[:40]
            note = f"Skipped {counted(len(rows), 'line')} {where} the table, from {start!r}."
            self.notes = list(dict.fromkeys([*self.notes, note]))  # a file is read more than once

    def _blocks(self) -> Iterator[tuple[bytes, bool]]:
        """Blocks that end with a row, and whether each is the last. The first is small, as it is read more often."""
        rest, seen = b"", 0
        for index, (piece, is_last) in enumerate(self._pieces()):
            piece = piece if index else piece.removeprefix(codecs.BOM_UTF8)
            if b"\r" in piece:
                piece = re.sub(rb"\r(?!\n)", b"\n", piece)
            if self._reading.lines:
                lines, stop = piece.splitlines(keepends=True), self._last_line and self._last_line - seen
                piece, seen = b"".join(lines[max(self._first_line - 1 - seen, 0) : stop]), seen + len(lines)
                is_last |= seen >= (self._last_line or math.inf)
            block = rest + piece
            if is_last:
                yield from [(block.rstrip(b"\r\n") + b"\n", True)] if block else []
                return
            if block:
                if not (end := _last_row_end(block)):
                    raise ValueError(f"{self.name} has a line longer than {_LINE_BYTES:,} bytes")
                yield block[:end], False
                rest = block[end:]

    def _pieces(self) -> Iterator[tuple[bytes, bool]]:
        """Whole lines in UTF-8, and whether they are the last."""
        opener: Any = gzip.open if self.name.lower().endswith(".gz") else open
        sizes = chain([FIRST_BYTES], repeat(BLOCK_BYTES))
        try:
            with opener(self.name, "rb") if self._sheet is None else BufferedReader(BytesIO(self._sheet)) as file:
                if self._encoding is None:
                    yield from ((_read_to_line_end(file, size), not file.peek(1)) for size in sizes)
                with TextIOWrapper(file, self._encoding, newline="") as text:
                    ahead = ""
                    for size in sizes:
                        piece, ahead = ahead + text.read(size) + text.readline(_LINE_BYTES), text.read(1)
                        yield piece.encode(), not ahead
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise ValueError(f"can't read {self.name}: {error}") from None

    def _lines(self, block: bytes, line: int) -> StringIO:
        try:
            return StringIO(block.decode())
        except UnicodeDecodeError as error:
            line += block.count(b"\n", 0, error.start)
            raise ValueError(
                f"{self.name}, line {line}: not UTF-8 text; give its encoding, such as cp1252 or utf-16"
            ) from None

    @_long_cells()
    def _read_carefully(self, block: bytes, line: int, decimal_comma: bool | None) -> Chunk:
        reader = _split(self._lines(block, line), self.separator, strict=True)
        rows, lines, start = [], [], line
        try:
            for row in reader:
                if self.fields == 1 or "".join(row).strip():  # with one column, a blank line is a missing cell
                    if len(row := row or [""]) != self.width and self._is_ragged(row):
                        raise ValueError(
                            f"{self.name}, line {start}: {self.separator.join(row)[:60]!r} doesn't have the "
                            f"table's {self.width} cells but {len(row)}{_WAY_OUT}"
                        )
                    rows.append(row)
                    lines.append(start)
                start = line + reader.line_num
        except csv.Error as error:
            raise ValueError(f"{self.name}, line {start}: a quotation mark is out of place ({error})") from None

        def stored(column: int) -> list[str]:
            return [row[column] for row in rows]

        return Chunk(
            len(rows),
            lambda column: text_cells(stored(column), decimal_comma),
            lambda row: f"{self.name}, line {lines[row]}",
            stored,
            _WAY_OUT,
        )

    def _is_ragged(self, row: list[str]) -> bool:
        return len(row) < self.width or bool("".join(row[self.width :]).strip())

    def _read_fast(self, block: bytes, line: int, kinds: Mapping[int, str], decimal_comma: bool | None) -> Chunk | None:
        """None unless every line is one full row."""
        import polars as pl

        numbers = {column for column, kind in kinds.items() if kind == "number"}
        for typed in (numbers, ()) if numbers and not decimal_comma else ((),):
            schema = {str(column): pl.Float64 if column in typed else pl.String for column in range(self.fields)}
            try:
                frame = pl.read_csv(block, has_header=False, schema=schema, separator=self.separator)
                break
            except (pl.exceptions.PolarsError, OSError):
                continue
        else:
            return None
        if b'"' in block and (frame.height != block.count(b"\n") or self.separator.encode() + b' "' in block):
            return None
        if self.separator == " " and (b"\t" in block or any(frame.null_count().row(0)[: self.width])):
            return None

        def is_blank(column: int) -> np.ndarray:
            cells = frame.to_series(column)
            blank = cells.str.strip_chars().fill_null("") == "" if cells.dtype == pl.String else cells.is_null()
            return blank.to_numpy()

        if not all(is_blank(column).all() for column in range(self.width, self.fields)):
            return None
        if (short := np.flatnonzero(is_blank(self.width - 1))).size:  # polars pads short rows in silence
            lines = block.split(b"\n")
            rows = _split((lines[row].decode() for row in short), self.separator)
            with _long_cells():
                if any(self._is_ragged(row) or not "".join(row).strip() for row in rows):
                    return None
        return Chunk(
            frame.height,
            lambda column: polars_cells(frame.to_series(column), kinds[column], decimal_comma, self._missing),
            lambda row: f"{self.name}, line {line + row}",
            lambda column: self._read_carefully(block, line, decimal_comma).stored(column),
            _WAY_OUT,
        )


def _read_to_line_end(file: Any, size: int) -> bytes:
    if isinstance(file, gzip.GzipFile):
        return file.read(size) + file.readline(_LINE_BYTES)
    start = file.tell()  # finding the end first spares a copy of the block
    file.seek(size, os.SEEK_CUR)
    size += len(file.readline(_LINE_BYTES))
    file.seek(start)
    return file.read(size)


def _last_row_end(block: bytes) -> int:
    """Past the last line end that lies outside quotes, or past the very last if none is near."""
    end = last = block.rfind(b"\n") + 1
    quotes = np.count_nonzero(np.frombuffer(block, np.uint8, end) == ord('"')) if b'"' in block else 0
    while quotes % 2 and end > max(0, last - _LINE_BYTES):
        start = block.rfind(b"\n", 0, end - 1) + 1
        quotes, end = quotes - block.count(b'"', start, end), start
    return last if quotes % 2 or not end else end


def _refuse_labelled_totals(name: str, last_block: bytes) -> None:
    """A spreadsheet's last row is often its totals, which would pass for data and outweigh the rest."""
    above, _, last = last_block[-_TAIL_BYTES:].rstrip(b' ",;|\t\r\n').rpartition(b"\n")
    if (match := re.match(_TOTALS_LINE, last)) and not re.search(_TOTALS_LINE, above):
        raise ValueError(
            f"{name}: the last line, {match[1].decode()!r}, is a row of totals; end the table above it with lines"
        )


class TextLayout(NamedTuple):
    separator: str
    header: list[str] | None
    width: int  # columns
    fields: int  # of a usual row: one more than `width` after a trailing separator
    skip: int  # lines above the first row of data
    has_row_names: bool


def _split(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """A csv.reader for these lines. Read it within `_long_cells`."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


@_long_cells()
def _find_layout(lines: list[str], names: Collection[str]) -> TextLayout:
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
    return TextLayout(
        separator,
        header=header and header[:width],
        width=width,
        fields=max(width, fields),
        skip=skip,
        has_row_names=has_row_names,
    )


def _has_decimal_commas(block: bytes, separator: str) -> bool | None:
    """None while no cell shows which mark the file uses. 1,234 shows nothing."""
    if separator == ",":
        return False if re.search(rb"\d\.\d", block[:_SAMPLE_BYTES]) else None
    return _vote_on_the_mark(block, separator, b",")


def _vote_on_the_mark(block: bytes, separator: str, first: bytes) -> bool | None:
    """Among the cells from the first such mark on."""
    if separator == "," or first not in block:
        return None
    start = max(0, block.find(first) - _NUMBER_BYTES)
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
    reader = _split(lines, separator)
    rows = ((reader.line_num, [label(cell) for cell in row]) for row in reader)
    return {line: row for line, row in rows if any(row)}


_read_rows = _long_cells()(_rows)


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
