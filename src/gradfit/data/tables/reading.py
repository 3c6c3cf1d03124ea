"""The options that say how to read a table's cells."""

import codecs
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradfit.data.tables.cells import MISSING, label

READING_OPTIONS = ("categorical", "exclude", "na", "encoding", "sheet")


class Reading(NamedTuple):
    categorical: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    na: tuple[str, ...] | None = None  # None for the usual words
    encoding: str | None = None
    sheet: str | int | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Reading":
        categorical, exclude, na, encoding, sheet = (arguments.get(name) for name in READING_OPTIONS)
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
        )

    @property
    def missing_words(self) -> tuple[str, ...]:
        return MISSING if self.na is None else self.na


USUAL_READING = Reading()


def as_names(given: Any) -> list[str] | None:
    return None if given is None else [label(name) for name in ([given] if np.isscalar(given) else given)]
