"""The cells of a column as every format delivers them, and what one cell's text means.

A number may be plain, or as a spreadsheet shows it: with a unit, or with marks between the thousands.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradfit.data.schema import Notation

BATCH_VALUES = 2**21  # 16 MB of float64
MISSING = (  # as spelt here in a column of text, and in any case in one of numbers or dates
    *("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "?", ".", ".."),
    *("#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"),
)
DOUBTFUL = (
    "may have a thousands separator or a decimal mark, and the table doesn't show which; set decimal to ',' or '.'"
)
TRUTHS = {"false": 0.0, "true": 1.0}
ISO = "%Y-%m-%d"
DATE_FORMS = (
    *(ISO, "%Y/%m/%d", "%Y.%m.%d", "%y-%m-%d", "%Y-%m", "%Y/%m", "%m/%Y"),
    *(mark.join([*order, year]) for year in ("%Y", "%y") for order in (("%d", "%m"), ("%m", "%d")) for mark in "/.-"),
    *(form.replace("%b", month) for month in ("%b", "%B") for form in ("%d %b %Y", "%b %d, %Y", "%b %d %Y", "%b %Y")),
    *("%d-%b-%Y", "%d-%b-%y", "%b-%Y"),
)
ISO_START = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T\d\d")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# 1,234.5  -$12  EUR 5  40 kg  9 m2  7%
_SHOWN = re.compile(
    r"([-+−]?)([A-Z]{3}(?= )|[A-Z]{0,2}[$€£¥₹]|) ?([-+−]?\d(?:[\d.,' ]*\d)?) ?([^\d.,]{0,12}(?:(?<=[a-z])[23])?)"
)
_MARKS = ",.' "


class TextCells(NamedTuple):
    """Text cells: row i holds `labels[codes[i]]`. A missing cell holds ""."""

    codes: np.ndarray
    labels: list[str]
    categorical: bool = False  # the user's own type says so: never taken for numbers or dates
    decimal_comma: bool | None = None  # None if the file doesn't show its decimal mark
    order: tuple[str, ...] = ()  # of the levels, if the user's type declares one


Cells = np.ndarray | TextCells  # an array holds numbers or datetime64
Parts = list[tuple[str, Any]]  # each column's name, and its numbers or levels


class Chunk(NamedTuple):
    """Consecutive rows of a source."""

    rows: int
    cells: Callable[[int], Cells]  # by the column's position
    place: Callable[[int], str]  # of a row, for messages
    stored: Callable[[int], Iterable[Any]]  # a column's cells before any rounding; slow
    way_out: str = ""  # advice for a row that isn't data


class Reader(Protocol):
    """One file or frame."""

    name: str
    header: list[str] | None
    width: int
    index: Collection[int]  # the columns that only label the rows
    decimal_comma: bool | None  # as far as it has been read
    notes: Collection[str] = ()  # on lines that were skipped

    def chunks(self, kinds: Mapping[int, str]) -> Iterator[Chunk]:
        """Only these columns will be asked for. Knowing their kinds may speed reading."""


def refuse(chunk: Chunk, faulty: np.ndarray, name: str, problem: str) -> ValueError:
    """The error for the first faulty row."""
    return ValueError(f"{chunk.place(int(np.argmax(faulty)))}, column {name!r}: {problem}")


def text_cells(texts: Sequence[str], decimal_comma: bool | None = None) -> TextCells:
    index: dict[str, int] = {}
    codes = np.array([index.setdefault(text, len(index)) for text in texts], np.intp)
    return TextCells(codes, list(index), decimal_comma=decimal_comma)


def lowered(words: Iterable[str]) -> frozenset[str]:
    """The cells that are missing from a column of numbers or dates, in lower case."""
    return frozenset(["", *map(str.lower, words)])


def label(value: Any) -> str:
    """The text of a cell or a name, less the differences that a reader can't see."""
    if not isinstance(value, str):
        whole = isinstance(value, float) and value.is_integer()
        return "" if value is None or value != value else str(int(value) if whole else value)
    return unicodedata.normalize("NFC", " ".join(value.replace("\0", "").split()))


def number(text: str, decimal_comma: bool | None = None) -> float | None:
    """NaN for an empty cell, None for one that isn't a number."""
    if "_" in text or (decimal_comma and "." in text):  # float() would take 1_0, and 1.234 for a fraction
        return None
    try:
        return float(text.replace(",", ".") if decimal_comma else text)
    except ValueError:
        text = label(text).lower()
    if text.startswith("−"):
        return number("-" + text[1:], decimal_comma)
    return TRUTHS.get(text) if text else math.nan


def days(text: str, form: str) -> float | None:
    """Days since 1970 of a date in this form or in ISO's. NaN for an empty cell, None for other text."""
    text = label(text)
    if not text:
        return math.nan
    try:
        if ISO_START.match(text):
            moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        else:
            clock = {0: "", 1: " %H:%M"}.get(text.count(":"), " %H:%M:%S")
            if text.upper().endswith((" AM", " PM")):
                clock = clock.replace("%H", "%I") + " %p"
            moment = datetime.strptime(text, form + clock)
            if "%y" in form and moment.year >= 2040:  # '55 is more likely a birth than a plan
                return None
    except ValueError:
        return None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) / timedelta(days=1)


def shown_parts(text: str) -> tuple[str, str, str] | None:
    """What stands before the number, the number with its sign, and what stands after it."""
    match = _SHOWN.fullmatch(text)
    if not match:
        return None
    digits = match[1] + match[3]
    is_number = number(digits.replace(",", ".")) is not None or any(_is_grouped(digits, mark) for mark in _MARKS)
    return (match[2], digits, match[4]) if is_number else None


def has_symbol(text: str) -> bool:
    """Whether its unit is one that no name of a level has."""
    found = shown_parts(text)
    return found is not None and bool(found[0] or re.fullmatch(r"[%$€£¥₹]|", found[2]))


def detect_notation(texts: Collection[str], decimal_comma: bool | None) -> Notation:
    """The notation of the first cell that has one. Any cell in another is refused when it is read."""
    found = [each for text in texts if (each := shown_parts(text))]
    if not found:
        return Notation()
    before, _, after = found[0]
    odd = [digits for _, digits, _ in found if number(digits, decimal_comma) is None]
    mark = next((mark for mark in _MARKS if odd and all(_is_grouped(digits, mark) for digits in odd)), "")
    if mark == "," and decimal_comma is None and not _shows_thousands(odd, found):
        mark = ""
    return Notation(before, after, mark)


def shown_number(text: str, notation: Notation, decimal_comma: bool | None, may_lack_unit: bool) -> float | None:
    """None unless it is a number in this notation."""
    found = shown_parts(text)
    before, digits, after = found or ("", text, "")
    if text and (before, after) != notation[:2] and (before or after or not may_lack_unit):
        return None
    if notation.thousands and _is_grouped(digits, notation.thousands):
        is_one_mark = digits.count(",") + digits.count(".") == 1
        if is_one_mark and notation.thousands == ("," if decimal_comma else "."):
            return None  # in this file that mark is the decimal one
        return number(digits.replace(notation.thousands, "").replace(",", "."))
    return number(digits, decimal_comma or (notation.thousands == "." and "," in digits))


def is_day_first(form: str) -> bool | None:
    """None if the form has no day, names the month, or begins with the year."""
    return {"%d%m": True, "%m%d": False}.get(form[:2] + form[3:5])


def is_doubtful(text: str) -> bool:
    """As 1,150 is."""
    found = shown_parts(text)
    return found is not None and bool(re.fullmatch(r"[-+−]?[1-9]\d{0,2}[,.]\d{3}", found[1]))


def _is_grouped(digits: str, mark: str) -> bool:
    decimal = "[.,]" if mark not in ".," else "," if mark == "." else r"\."
    return bool(re.fullmatch(rf"[-+−]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+({decimal}\d+)?", digits))


def _shows_thousands(with_commas: list[str], found: list[tuple[str, str, str]]) -> bool:
    """With decimal commas, 1,150 would be written 1,15, or 850 would be written 850,000."""
    if found[0][0] in ("$", "£") or not all(map(is_doubtful, with_commas)):
        return True
    return any(digits.endswith("0") for digits in with_commas) and len(with_commas) < len(found)
