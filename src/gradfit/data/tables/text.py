"""Delimited text, in blocks of whole rows.

polars reads large, regular blocks. The csv module reads the rest: it needs no import time, and knows
the line of each fault.
"""

import codecs
import csv
import gzip
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from io import BufferedReader, BytesIO, StringIO, TextIOWrapper
from itertools import chain, repeat
from typing import Any

import numpy as np

from gradfit.data.tables import workbooks
from gradfit.data.tables.cells import Chunk, lowered, text_cells
from gradfit.data.tables.frames import polars_cells
from gradfit.data.tables.layout import LINE_BYTES, find_layout, has_decimal_commas, long_cells, split
from gradfit.data.tables.reading import Reading
from gradfit.data.tables.totals import refuse_labelled_totals

SMALL_BYTES = 2**20  # the csv module reads this much in about the time it takes to import polars
FIRST_BYTES = 2**18  # below SMALL_BYTES, so that learning the columns needs no polars
BLOCK_BYTES = 2**24  # enough to keep polars' threads busy
HEAD_LINES = 60  # room for a title and notes, and for enough rows below them to show the layout


class TextFile:
    def __init__(self, path: str, names: Collection[str], reading: Reading, one_of_many: bool = False) -> None:
        self.name, self._small = path, 0 if one_of_many else SMALL_BYTES
        self._sheet = workbooks.as_csv(path, reading.sheet) if path.lower().endswith(workbooks.EXTENSIONS) else None
        self._encoding = reading.encoding if self._sheet is None else None
        self._missing = lowered(reading.missing_words)
        blocks = self._blocks()
        top = next(blocks, b"")
        if len(top) < FIRST_BYTES // 2:  # it may have ended early, above a long quoted cell
            top += next(blocks, b"")
        head = top.split(b"\n", HEAD_LINES)[:HEAD_LINES]
        lines = list(self._lines(b"\n".join(head), 1))
        try:
            self.separator, self.header, self.width, self.fields, self.skip, has_row_names = find_layout(lines, names)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}: {error}") from None
        self.index: Collection[int] = (0,) if has_row_names else ()

    def chunks(self, kinds: Mapping[int, str]) -> Iterator[Chunk]:
        line, decimal_comma = 1, None
        for block in self._blocks():
            if line <= self.skip:
                block, line = b"".join(block.split(b"\n", self.skip)[self.skip :]), self.skip + 1
            if decimal_comma is None:
                decimal_comma = has_decimal_commas(block, self.separator)
            chunk = self._read_fast(block, line, kinds, decimal_comma) if len(block) > self._small else None
            yield chunk or self._read_carefully(block, line, decimal_comma)
            line += chunk.rows if chunk else block.count(b"\n")

    def _blocks(self) -> Iterator[bytes]:
        """Blocks that end with a row. The first is small, as it is read again to learn the columns."""
        rest = None
        for piece, is_last in self._pieces():
            block = piece.removeprefix(codecs.BOM_UTF8) if rest is None else rest + piece
            if b"\r" in block:
                block = re.sub(rb"\r(?!\n)", b"\n", block)
            if is_last:
                refuse_labelled_totals(self.name, block)
                yield from [block.rstrip(b"\r\n") + b"\n"] if block else []
                return
            end = _last_row_end(block)
            if not end:
                raise ValueError(f"{self.name} has a line longer than {LINE_BYTES:,} bytes")
            yield block[:end]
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
                        piece, ahead = ahead + text.read(size) + text.readline(LINE_BYTES), text.read(1)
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

    @long_cells()
    def _read_carefully(self, block: bytes, line: int, decimal_comma: bool | None) -> Chunk:
        reader = split(self._lines(block, line), self.separator, strict=True)
        rows, lines, start = [], [], line
        try:
            for row in reader:
                if self.fields == 1 or "".join(row).strip():  # with one column, a blank line is a missing cell
                    if len(row := row or [""]) != self.width and self._is_ragged(row):
                        raise ValueError(
                            f"{self.name}, line {start}: {self.separator.join(row)[:60]!r} doesn't have the "
                            f"table's {self.width} cells but {len(row)}; mend or delete the line"
                        )
                    rows.append(row)
                    lines.append(start)
                start = line + reader.line_num
        except csv.Error as error:
            raise ValueError(f"{self.name}, line {start}: a quotation mark is out of place ({error})") from None
        return Chunk(
            len(rows),
            lambda column: text_cells([row[column] for row in rows], decimal_comma),
            lambda row: f"{self.name}, line {lines[row]}",
            lambda column: [row[column] for row in rows],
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
            rows = split((lines[row].decode() for row in short), self.separator)
            with long_cells():
                if any(self._is_ragged(row) or not "".join(row).strip() for row in rows):
                    return None
        return Chunk(
            frame.height,
            lambda column: polars_cells(frame.to_series(column), kinds[column], decimal_comma, self._missing),
            lambda row: f"{self.name}, line {line + row}",
            lambda column: self._read_carefully(block, line, decimal_comma).stored(column),
        )


def _read_to_line_end(file: Any, size: int) -> bytes:
    if isinstance(file, gzip.GzipFile):
        return file.read(size) + file.readline(LINE_BYTES)
    start = file.tell()  # finding the end first spares a copy of the block
    file.seek(size, os.SEEK_CUR)
    size += len(file.readline(LINE_BYTES))
    file.seek(start)
    return file.read(size)


def _last_row_end(block: bytes) -> int:
    """Past the last line end that lies outside quotes, or past the very last if none is near."""
    end = last = block.rfind(b"\n") + 1
    quotes = np.count_nonzero(np.frombuffer(block, np.uint8, end) == ord('"')) if b'"' in block else 0
    while quotes % 2 and end > max(0, last - LINE_BYTES):
        start = block.rfind(b"\n", 0, end - 1) + 1
        quotes, end = quotes - block.count(b'"', start, end), start
    return last if quotes % 2 or not end else end
