"""Whether each column holds numbers, dates or text, and so which are the features, the targets and the weights."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from gradfit.data.schema import IN_A_FIT, Column, Notation
from gradfit.data.tables.arguments import Reading
from gradfit.data.tables.cells import (
    DATE_FORMS,
    ISO,
    ISO_START,
    TRUTHS,
    Cells,
    Chunk,
    Reader,
    TextCells,
    days,
    detect_notation,
    has_symbol,
    is_day_first,
    label,
    lowered,
    number,
    refuse,
    shown_parts,
)
from gradfit.data.tables.columns import WAYS_PAST, column_names, data_names, listing, locate

SAMPLE_CELLS = 10_000  # enough rows to tell levels, which repeat, from names and notes, which don't
_PARSED_CELLS = 200  # distinct ones that vote on the kind; parsing them is slow
_DATED_CELLS = 20  # of those, the ones that are tried in every form of date, which is slower still
_NUMBERING_ROWS = 100  # enough to know a column that numbers the rows
_LONGEST_DATE = 40  # characters; longer text is prose that mentions a year
_FEW_LEVELS = 5  # such as "36 months" or "2WD"; more distinct numbers with one unit are measurements
_FEW_BANDS = 20  # "2 years" is a band too, where the column has an open one
_OPEN_BAND = re.compile(r"(^[<>≤≥]=? ?[\d.]+|^\d+\+) ?[^\W\d]")  # such as "< 1 year" or "10+ years"
_DATE_LIKE = re.compile(r"(.*\D)?\d\d?\D.*(?<!\d)(19|20)\d\d(\D.*)?")


class KindDetector:
    """Looks at one column, chunk by chunk, until it can tell what the column holds."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self._missing = name, lowered(reading.missing_words)
        self._rows = self._present = 0
        self._is_known = False
        known = {column.name.casefold(): column for column in reading.model.features} if reading.model else {}
        self._was_day_first = known.get(name.casefold(), Column(name)).is_day_first
        self.notation, self.order = Notation(), tuple[str, ...]()
        self.kind: Literal["number", "date", "text"] | None = None  # None while every cell is missing
        self.date_forms: list[str] = []  # those that fit so far
        self._numbers_rows = False
        self._counts: Counter[str] = Counter()
        self._ambiguity: ValueError | None = None  # about the first date that those forms read differently

    def see(self, chunk: Chunk, column: int) -> bool:
        """Whether the column is now known. One that has been mostly missing so far must be counted to the end."""
        cells = chunk.cells(column)
        if isinstance(cells, TextCells):
            absent = ("",) if cells.categorical else self._missing
            is_present = np.array([text.strip().lower() not in absent for text in cells.labels])[cells.codes]
        else:
            is_present = cells == cells
        self._rows, self._present = self._rows + chunk.rows, self._present + int(is_present.sum())
        self._is_known = self._is_known or self._look_at(cells, chunk)
        return self._is_known and not self.is_mostly_missing

    @property
    def is_mostly_missing(self) -> bool:
        return 2 * self._present < self._rows

    def _look_at(self, cells: Cells, chunk: Chunk) -> bool:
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
            if all(number(text, cells.decimal_comma) is not None for text in texts[:_PARSED_CELLS]):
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
        plain = {text for text in counts if number(text, decimal_comma) is not None}
        if len(plain) == len(counts):
            self.kind = "number"
            return
        plain = {text for text in plain if text.lower() not in TRUTHS}
        most_levels = _FEW_BANDS if any(map(_OPEN_BAND.search, counts)) else _FEW_LEVELS
        are_few = len(counts) <= min(most_levels, self._counts.total() / 2)
        shown = [shown_parts(text) for text in counts if not are_few or has_symbol(text)]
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
            has_one_symbol = [*units.values()] == [len(counts)] and all(map(has_symbol, counts))
            self.kind = "number" if most_rows or most_cells or has_one_symbol else "text"
            if self.kind == "number":
                self.notation = detect_notation(self._counts, decimal_comma)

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
            if not self._ambiguity and len(set(readings.values())) > 1:
                code = [label(raw) for raw in cells.labels].index(text)
                problem = (
                    f"{text!r} is a date whose day and month can't be told apart; use YYYY-MM-DD{IN_A_FIT}{WAYS_PAST}"
                )
                self._ambiguity = refuse(chunk, cells.codes == code, self.name, problem)

    @property
    def has_no_numbers(self) -> bool:
        return bool(self._counts) and all(number(text) is None for text in self._counts)

    def date_form(self) -> str:
        as_before = [form for form in self.date_forms if is_day_first(form) == self._was_day_first is not None]
        forms = as_before or self.date_forms
        if len(forms) > 1 and self._ambiguity:
            raise self._ambiguity
        return forms[0] if forms else ISO

    @property
    def day_first(self) -> bool | None:
        return is_day_first(self.date_forms[0]) if len(self.date_forms) == 1 else None

    def why_useless(self, missing_is_level: bool) -> str | None:
        if self.kind is None:
            return "it has no values"
        if self._numbers_rows:
            return "it has no name, and numbers the rows"
        if self.kind != "text" or not self._counts:
            return None
        if 2 * list(self._counts.values()).count(1) > self._counts.total() * (
            self._rows / self._present if missing_is_level else 1
        ):
            return "its text differs in most rows"
        if len(self._counts) > 1 and all(
            len(text) < _LONGEST_DATE and _DATE_LIKE.fullmatch(text) for text in self._counts
        ):
            return f"its dates, such as {next(iter(self._counts))!r}, are not in a known form such as YYYY-MM-DD"
        return None


def detect_kinds(
    readers: Iterable[Reader], wanted: list[str], reading: Reading, names: list[str] | None = None
) -> dict[str, KindDetector]:
    """Read on until every column's kind is known: seldom past the first chunk."""
    detectors = {name: KindDetector(name, reading) for name in wanted}
    for reader in readers if wanted else ():
        unknown = dict(zip(locate(wanted, names or column_names(reader), reader), wanted, strict=True))
        for chunk in reader.chunks(dict.fromkeys(unknown, "text")):
            unknown = {at: name for at, name in unknown.items() if not (chunk.rows and detectors[name].see(chunk, at))}
            if not unknown:
                return detectors
        wanted = list(unknown.values())
    return detectors


class ColumnNames(NamedTuple):
    """Names as the user gave them. None leaves the choice to the table."""

    targets: list[str] | None
    weights: list[str]  # at most one
    features: list[str] | None

    @property
    def names(self) -> list[str]:
        return [*(self.targets or ()), *self.weights, *(self.features or ())]


class Selection(NamedTuple):
    features: list[Column]
    targets: list[Column]
    weights: list[Column]  # at most one
    date_forms: dict[str, str]
    left_out: dict[str, str]  # column → why
    categorical: set[str]  # as the user named them


def select(request: ColumnNames, reading: Reading, missing: str, first: Reader, readers: Iterable[Reader]) -> Selection:
    """`first` gives the names. `readers` is read until every column's kind is known."""
    names = column_names(first)
    excluded, categorical = (
        {names[at] for at in locate(set(given), names, first)} for given in (reading.exclude, reading.categorical)
    )
    targets = request.targets
    if targets is None:
        targets = [_default_target(first, [name for name in data_names(first) if name not in excluded])]
    chosen = [names[column] for column in locate(request._replace(targets=targets).names, names, first)]
    outputs = chosen[: len(targets + request.weights)]
    if both := (excluded | categorical) & set(outputs):
        raise ValueError(f"column {min(both)!r} is a target or the weights, so it can't be in exclude or categorical")
    taken = excluded | set(outputs)
    inputs = [name for name in (data_names(first) if request.features is None else chosen) if name not in taken]

    detectors = detect_kinds(readers, inputs + outputs, reading)
    for name in outputs:
        if detectors[name].kind == "text" and detectors[name].has_no_numbers:
            raise ValueError(f"column {name!r} is text, but a target or weights must be numbers")
    may_leave = [name for name in inputs if request.features is None and name not in categorical]
    left_out = {name: why for name in may_leave if (why := detectors[name].why_useless(missing == "level"))}
    sparse = [
        name
        for name in may_leave
        if detectors[name].is_mostly_missing
        and (missing == "drop" or (missing == "level" and detectors[name].kind != "text"))
    ]
    if len({*left_out, *sparse}) < len(inputs):  # with no other feature, its rows are all there is to fit
        left_out = dict.fromkeys(sparse, "it is missing in most rows") | left_out

    def column(name: str, kind: Literal["number", "date", "text"]) -> Column:
        found = detectors[name]
        if kind == "text":
            return Column(name, kind, order=found.order, missing_is_level=missing == "level")
        return Column(name, kind, notation=found.notation, is_day_first=found.day_first if kind == "date" else None)

    kept = [name for name in inputs if name not in left_out]
    features = [column(name, "text" if name in categorical else detectors[name].kind or "number") for name in kept]
    numbers = [column(name, "date" if detectors[name].kind == "date" else "number") for name in outputs]
    return Selection(
        features=features,
        targets=numbers[: len(targets)],
        weights=numbers[len(targets) :],
        date_forms={each.name: detectors[each.name].date_form() for each in features + numbers if each.kind == "date"},
        left_out=left_out,
        categorical=categorical,
    )


def _default_target(reader: Reader, names: list[str]) -> str:
    named = [name for name in names if name != "Unnamed: 0"]
    # A number among two names may mean a faulty row of data, and no header at all.
    two_columns = named == ["0", "1"] or (len(named) == 2 and all(number(name) is None for name in named))
    if two_columns or (reader.header is None and reader.width > 1):
        return names[-1]
    raise ValueError(f"name the target, one of the columns of {reader.name}: {listing(names)}")
