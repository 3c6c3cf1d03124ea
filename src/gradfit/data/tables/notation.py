"""Numbers as a spreadsheet shows them: with a unit, or with marks between the thousands."""

import re
from collections.abc import Collection

from gradfit.data.schema import Notation
from gradfit.data.tables.cells import number

# 1,234.5  -$12  EUR 5  40 kg  9 m2  7%
_SHOWN = re.compile(
    r"([-+−]?)([A-Z]{3}(?= )|[A-Z]{0,2}[$€£¥₹]|) ?([-+−]?\d(?:[\d.,' ]*\d)?) ?([^\d.,]{0,12}(?:(?<=[a-z])[23])?)"
)
_MARKS = ",.' "


def parts(text: str) -> tuple[str, str, str] | None:
    """What stands before the number, the number with its sign, and what stands after it."""
    match = _SHOWN.fullmatch(text)
    if not match:
        return None
    digits = match[1] + match[3]
    is_number = number(digits.replace(",", ".")) is not None or any(_is_grouped(digits, mark) for mark in _MARKS)
    return (match[2], digits, match[4]) if is_number else None


def has_symbol(text: str) -> bool:
    """Whether its unit is one that no name of a level has."""
    found = parts(text)
    return found is not None and bool(found[0] or re.fullmatch(r"[%$€£¥₹]|", found[2]))


def detect(texts: Collection[str], decimal_comma: bool | None) -> Notation:
    """The notation of the first cell that has one. Any cell in another is refused when it is read."""
    found = [each for text in texts if (each := parts(text))]
    if not found:
        return Notation()
    before, _, after = found[0]
    odd = [digits for _, digits, _ in found if number(digits, bool(decimal_comma)) is None]
    mark = next((mark for mark in _MARKS if odd and all(_is_grouped(digits, mark) for digits in odd)), "")
    if mark == "," and decimal_comma is None and not _shows_thousands(odd, found):
        mark = ""
    return Notation(before, after, mark)


def value(text: str, notation: Notation, decimal_comma: bool | None, may_lack_unit: bool) -> float | None:
    """None unless it is a number in this notation."""
    found = parts(text)
    before, digits, after = found or ("", text, "")
    if text and (before, after) != notation[:2] and (before or after or not may_lack_unit):
        return None
    if notation.thousands and _is_grouped(digits, notation.thousands):
        is_one_mark = digits.count(",") + digits.count(".") == 1
        if is_one_mark and notation.thousands == ("," if decimal_comma else "."):
            return None  # in this file that mark is the decimal one
        return number(digits.replace(notation.thousands, "").replace(",", "."))
    return number(digits, bool(decimal_comma) or (notation.thousands == "." and "," in digits))


def is_doubtful(text: str) -> bool:
    """As 1,150 is."""
    found = parts(text)
    return found is not None and bool(re.fullmatch(r"[-+−]?[1-9]\d{0,2}[,.]\d{3}", found[1]))


def _is_grouped(digits: str, mark: str) -> bool:
    decimal = "[.,]" if mark not in ".," else "," if mark == "." else r"\."
    return bool(re.fullmatch(rf"[-+−]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+({decimal}\d+)?", digits))


def _shows_thousands(with_commas: list[str], found: list[tuple[str, str, str]]) -> bool:
    """With decimal commas, 1,150 would be written 1,15, or 850 would be written 850,000."""
    if found[0][0] in ("$", "£") or not all(map(is_doubtful, with_commas)):
        return True
    return any(digits.endswith("0") for digits in with_commas) and len(with_commas) < len(found)
