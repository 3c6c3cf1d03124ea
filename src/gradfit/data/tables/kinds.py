"""Whether a column holds numbers, dates or text, and its cells as such."""

import math
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice
from typing import Literal

import numpy as np

from gradfit.data.schema import Column, Notation
from gradfit.data.tables import notation
from gradfit.data.tables.cells import (
    DATE_FORMS,
    ISO,
    ISO_START,
    TRUTHS,
    Cells,
    Chunk,
    TextCells,
    days,
    label,
    lowered,
    number,
)

SAMPLE_CELLS = 10_000  # enough rows to tell levels, which repeat, from names and notes, which don't
_PARSED_CELLS = 200  # distinct ones that vote on the kind; parsing them is slow
_DATED_CELLS = 20  # of those, the ones that are tried in every form of date, which is slower still
_NUMBERING_ROWS = 100  # enough to know a column that numbers the rows
_LONGEST_DATE = 40  # characters; longer text is prose that mentions a year
_FEW_LEVELS = 5  # more distinct numbers with one unit are measurements
WAYS_PAST = "To take a feature as levels, name it in categorical; to leave it out, in exclude"
_DATE_LIKE = re.compile(r"(.*\D)?\d\d?\D.*(?<!\d)(19|20)\d\d(\D.*)?")


class KindDetector:
    """Looks at one column, chunk by chunk, until it can tell what the column holds."""

    def __init__(self, name: str, missing_words: Collection[str]) -> None:
        self.name, self._missing = name, lowered(missing_words)
        self.notation, self.order = Notation(), tuple[str, ...]()
        self.kind: Literal["number", "date", "text"] | None = None  # None while every cell is missing
        self.date_forms: list[str] = []  # those that fit so far
        self._numbers_rows = False
        self._counts: Counter[str] = Counter()
        self._ambiguous_date = ""  # the first date that those forms read differently

    def see(self, chunk: Chunk, column: int) -> bool:
        """Whether the column is now known."""
        cells = chunk.cells(column)
        if not isinstance(cells, TextCells):
            if cells[0] == cells[0] or (cells == cells).any():  # NaN and NaT differ from themselves
                self.kind = "date" if cells.dtype.kind == "M" else "number"
                self._note_numbering(cells)
            return self.kind is not None
        if cells.categorical:
            self.kind, self.order = "text", cells.order
            return True
        for start in range(0, chunk.rows, SAMPLE_CELLS):
            codes, repeats = np.unique(cells.codes[start : start + SAMPLE_CELLS], return_counts=True)
            texts = [cells.labels[code] for code in codes]
            if all(number(text, bool(cells.decimal_comma)) is not None for text in texts[:_PARSED_CELLS]):
                texts = texts[:_PARSED_CELLS]  # enough to know a column of numbers
            counts: Counter[str] = Counter()
            for text, count in zip(map(label, texts), repeats.tolist(), strict=False):
                if text.lower() not in self._missing:
                    counts[text] += count
            if counts and self.kind != "date":
                self._counts.update(counts)
                self._classify(cells.decimal_comma)
            if self.kind == "number":
                self._note_numbering(cells)
                return True
            if self.kind == "date":
                self._narrow(counts, chunk, cells)
            if len(self.date_forms) == 1 or (self.kind == "text" and self._counts.total() >= SAMPLE_CELLS):
                return True
        return False

    def _classify(self, decimal_comma: bool | None) -> None:
        """By majority, of rows or of distinct cells, so that a few bad cells never make a column text."""
        counts = dict(islice(self._counts.items(), _PARSED_CELLS))
        plain = {text for text in counts if number(text, bool(decimal_comma)) is not None}
        if len(plain) == len(counts):
            self.kind = "number"
            return
        plain = {text for text in plain if text.lower() not in TRUTHS}
        are_few = len(counts) <= min(_FEW_LEVELS, self._counts.total() / 2)  # as "36 months" and "2WD" are
        shown = [notation.parts(text) for text in counts if not are_few or notation.has_symbol(text)]
        units = Counter(found[::2] for found in shown if found)
        most_rows = 2 * sum(counts[text] for text in plain) >= sum(counts.values())
        most_cells = 2 * max(len(plain), *units.values(), 0) > max(2, len(counts))

        few = list(counts)[:_DATED_CELLS]
        dated = [text for text in few if text not in plain and re.search(r"\d[-/. T]|[- ]\d{4}", text)]
        iso = sum(bool(ISO_START.match(text)) for text in dated)
        forms = (ISO,) if 2 * iso >= len(dated) else DATE_FORMS
        fits = {form: sum(days(text, form) is not None for text in dated) for form in forms}
        if 2 * (best := max(fits.values())) >= len(few):
            self.kind, self.date_forms = "date", [form for form in forms if fits[form] == best]
        else:
            has_one_symbol = [*units.values()] == [len(counts)] and all(map(notation.has_symbol, counts))
            self.kind = "number" if most_rows or most_cells or has_one_symbol else "text"
            if self.kind == "number":
                self.notation = notation.detect(self._counts, decimal_comma)

    def _note_numbering(self, cells: Cells) -> None:
        if self.kind == "number" and self.name.startswith("Unnamed: "):
            if isinstance(cells, TextCells):
                values, rows = [*map(number, cells.labels[:_NUMBERING_ROWS])], len(cells.codes)
            else:
                values, rows = cells[:_NUMBERING_ROWS].tolist(), len(cells)
            distinct = len(set(values)) == min(rows, _NUMBERING_ROWS)
            whole = all(value is not None and value % 1 == 0 for value in values)
            self._numbers_rows = whole and (distinct or self.name == "Unnamed: 0")

    def _narrow(self, counts: Counter[str], chunk: Chunk, cells: TextCells) -> None:
        for text in counts:
            if len(self.date_forms) == 1:
                return
            readings = {form: day for form in self.date_forms if (day := days(text, form)) is not None}
            self.date_forms = list(readings) or self.date_forms
            if not self._ambiguous_date and len(set(readings.values())) > 1:
                code = [label(raw) for raw in cells.labels].index(text)
                self._ambiguous_date = (
                    f"{chunk.place(int(np.argmax(cells.codes == code)))}, column {self.name!r}: {text!r}"
                )

    @property
    def has_no_numbers(self) -> bool:
        return bool(self._counts) and all(number(text) is None for text in self._counts)

    def date_form(self) -> str:
        if len(self.date_forms) > 1 and self._ambiguous_date:
            raise ValueError(
                f"{self._ambiguous_date} is a date whose day and month can't be told apart; use YYYY-MM-DD. {WAYS_PAST}"
            )
        return self.date_forms[0] if self.date_forms else ISO

    def why_useless(self) -> str | None:
        if self.kind is None:
            return "it has no values"
        if self._numbers_rows:
            return "it has no name, and numbers the rows"
        if self.kind != "text" or not self._counts:
            return None
        if 2 * list(self._counts.values()).count(1) > self._counts.total():
            return "its text differs in most rows"
        if len(self._counts) > 1 and all(
            len(text) < _LONGEST_DATE and _DATE_LIKE.fullmatch(text) for text in self._counts
        ):
            return f"its dates, such as {next(iter(self._counts))!r}, are not in a known form such as YYYY-MM-DD"
        return None


def refuse(chunk: Chunk, faulty: np.ndarray, name: str, problem: str) -> ValueError:
    """The error for the first faulty row."""
    return ValueError(f"{chunk.place(int(np.argmax(faulty)))}, column {name!r}: {problem}")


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
            found = notation.value(label(text), column.notation, cells.decimal_comma, may_lack_unit)
        else:
            found = number(text, bool(cells.decimal_comma))
        return math.nan if found is None and label(text).lower() in missing else found

    values = [*map(parse, cells.labels)]
    if None not in values:
        return np.array(values, float)[cells.codes]
    faulty = np.array([value is None for value in values])[cells.codes]
    text = label(cells.labels[cells.codes[np.argmax(faulty)]])[:60]
    if date_form:
        problem = "is not a date like the others; use YYYY-MM-DD"
    elif notation.is_doubtful(text) and (notation.parts(text) or ())[::2] == column.notation[:2]:
        problem = "may have a thousands separator or a decimal mark, and the file doesn't show which; remove the first"
    elif notation.parts(text):
        problem = "is not written like the column's other numbers; use one unit, thousands separator and decimal mark"
    else:
        problem = "is not a number; correct it, delete the row if it isn't data, or list the word in na"
    raise refuse(chunk, faulty, column.name, f"{text!r} {problem}. {WAYS_PAST}")


def as_levels(cells: Cells, column: Column, missing_words: Collection[str]) -> TextCells:
    """With labels distinct and in order, and the missing cell's label first.

    A word is never missing if the column is known to have it as a level, or if the user's type says that it is one.
    """
    is_typed = isinstance(cells, TextCells) and cells.categorical
    if not isinstance(cells, TextCells):
        values, codes = np.unique(cells, return_inverse=True)
        cells = TextCells(codes, values.tolist(), categorical=True)
    known, missing = set(column.levels), set() if is_typed else set(missing_words)

    def level(text: str) -> str:
        if text in known:
            return text
        return "" if text in missing else text if is_typed else re.sub(r"^(-?\d+)\.0+$", r"\1", text)

    texts = [level(label(text)) for text in cells.labels]
    order = {text: code for code, text in enumerate(["", *column.in_order(set(texts) - {""})])}
    return TextCells(np.array([order[text] for text in texts])[cells.codes], list(order), cells.categorical)
