"""What the user's arguments say: whether the data is a table or a series, and how its cells are to be read.

It is all of the reader that a fit of plain arrays calls.
"""

import codecs
import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gradfit.data.schema import Schema, pandas_index
from gradfit.data.tables.cells import MISSING, label

READING_OPTIONS = ("categorical", "exclude", "na", "encoding", "sheet", "lines", "decimal")
Lines: TypeAlias = tuple[int | None, int | None]
DecimalMark: TypeAlias = Literal[",", "."]


class Reading(NamedTuple):
    categorical: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    na: tuple[str, ...] | None = None  # None for the usual words
    encoding: str | None = None
    sheet: str | int | None = None
    lines: Lines | None = None
    decimal: str | None = None
    model: Schema | None = None  # whose table settles what a new one leaves in doubt

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Reading":
        categorical, exclude, na, encoding, sheet, lines, decimal = (arguments.get(name) for name in READING_OPTIONS)
        if decimal not in (None, ",", "."):
            raise ValueError(f"decimal must be ',' or '.', not {decimal!r}")
        if lines is not None and not _are_lines(lines):
            raise ValueError(f"lines must be (first, last), each counted from 1 or None; not {lines!r}")
        if encoding is not None:
            try:
                "".encode(codecs.lookup(encoding).name)  # which also refuses codecs that aren't for text
            except (LookupError, TypeError):
                raise ValueError(f"encoding {encoding!r} is not known; try 'cp1252' or 'utf-16'") from None
        return cls(
            categorical=tuple(as_names(categorical) or ()),
            exclude=tuple(as_names(exclude) or ()),
            na=None if na is None else tuple(as_names(na) or ()),
            encoding=encoding,
            sheet=sheet,
            lines=lines and tuple(lines),
            decimal=decimal,
        )

    def for_model(self, schema: Schema) -> "Reading":
        return self._replace(na=schema.na, model=schema)

    def has_decimal_commas(self, shown: bool | None = None) -> bool | None:
        """By the user's word, or else as the file shows, or else as in the model's table. None if nothing tells."""
        mark = self.decimal or (None if shown is not None else self.model and self.model.decimal)
        return mark == "," if mark else shown

    @property
    def missing_words(self) -> tuple[str, ...]:
        return MISSING if self.na is None else self.na


USUAL_READING = Reading()


def _are_lines(lines: Any) -> bool:
    ends = [end for end in lines if end is not None] if isinstance(lines, tuple | list) and len(lines) == 2 else [0]
    return all(isinstance(end, int | np.integer) and end > 0 for end in ends) and ends == sorted(ends)


def as_names(given: Any) -> list[str] | None:
    return None if given is None else [label(name) for name in ([given] if np.isscalar(given) else given)]


def is_table(source: Any) -> bool:
    """Whether this is a path, several paths, or a pandas or polars frame."""
    if isinstance(source, list | tuple):
        return bool(source) and all(map(is_path, source))
    return not isinstance(source, np.ndarray) and (is_path(source) or is_frame(source))


def is_frame(source: Any) -> bool:
    return _is_pandas_or_polars(source, "DataFrame")


def is_series(values: Any) -> bool:
    return hasattr(values, "to_frame") and _is_pandas_or_polars(values, "Series")


def _is_pandas_or_polars(value: Any, class_name: str) -> bool:
    """Without importing either: nothing can be theirs before they are imported."""
    return any(isinstance(value, getattr(sys.modules.get(name), class_name, ())) for name in ("pandas", "polars"))


def is_path(source: Any) -> bool:
    return isinstance(source, str) or hasattr(source, "__fspath__")


def holds_numbers(series: Any) -> bool:
    return series.dtype.is_numeric() if pandas_index(series) is None else series.dtype.kind in "iuf"


def separate_names(values: Any, name: str, width: int) -> list[str]:
    """For the columns of y or weights: their own names if they have any."""
    if is_frame(values):
        return [label(column) for column in values.columns]
    if width == 1:
        return [label(getattr(values, "name", None)) or name]
    return [f"{name}{at + 1}" for at in range(width)]


def for_prediction(series: Any, schema: Schema) -> Any:
    """The frame that a series stands for, or the series itself where it is just numbers in order."""
    first, *others = schema.features
    index = pandas_index(series)
    if index is not None and _is_labelled_row(index, label(series.name), schema):
        return series.to_frame().T.infer_objects()
    if not others and (first.kind == "text" or not holds_numbers(series)):
        return series.to_frame(first.name)
    return series


def _is_labelled_row(index: Any, name: str, schema: Schema) -> bool:
    wanted = {column.name.casefold() for column in schema.features}
    has_words = index.dtype.kind in "OU"
    if len(wanted) > 1:  # it can only be a row, and labels that don't match must not pass for positions
        return has_words or wanted <= {label(key) for key in index}
    return has_words and name.casefold() not in wanted and wanted <= {label(key).casefold() for key in index}
