"""Which reader a source gets, and how its columns are named."""

import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradfit.data.tables.cells import Reader, label
from gradfit.data.tables.frames import Frame, NpyFile, ParquetFile
from gradfit.data.tables.reading import Reading
from gradfit.data.tables.text import TextFile

_LISTED_NAMES = 50  # a message that listed more would bury its point


def is_table(source: Any) -> bool:
    """Whether this is a path, several paths, or a pandas or polars frame."""
    if isinstance(source, list | tuple):
        return bool(source) and all(map(_is_path, source))
    return not isinstance(source, np.ndarray) and (_is_path(source) or is_frame(source))


def is_frame(source: Any) -> bool:
    return any(isinstance(source, getattr(sys.modules.get(name), "DataFrame", ())) for name in ("pandas", "polars"))


def _is_path(source: Any) -> bool:
    return isinstance(source, str) or hasattr(source, "__fspath__")


def open_readers(source: Any, names: Collection[str], reading: Reading) -> Iterator[Reader]:
    """Each file in turn, or the frame. `names` are expected in a header, which helps to find it."""
    if is_frame(source):
        yield Frame(source)
        return
    paths = [os.path.expanduser(os.fsdecode(path)) for path in ([source] if _is_path(source) else source)]
    for path in paths:
        if not os.path.isfile(path):  # a pipe too: a file is read more than once
            raise ValueError(f"{path} is not a regular file" if os.path.exists(path) else f"no such file: {path}")
    for path in paths:
        if path.lower().endswith((".parquet", ".pq")):
            yield ParquetFile(path)
        elif path.lower().endswith(".npy"):
            yield NpyFile(path)
        else:
            yield TextFile(path, names, reading, one_of_many=len(paths) > 2)


def column_names(reader: Reader) -> list[str]:
    if reader.header is None:
        return [*(f"x{column}" for column in range(1, reader.width)), "y"]
    return [name or f"Unnamed: {column}" for column, name in enumerate(reader.header)]


def data_names(reader: Reader) -> list[str]:
    """The columns that count without being asked for by name."""
    return [name for column, name in enumerate(column_names(reader)) if column not in reader.index]


def locate(wanted: Iterable[Any], names: Sequence[str], reader: Reader) -> list[int]:
    """The positions of columns. Letter case counts only where it tells two of them apart."""
    exact, caseless = defaultdict(list), defaultdict(list)
    for column, name in enumerate(names):
        exact[name].append(column)
        caseless[name.casefold()].append(column)
    found: dict[int, str] = {}
    for name in map(label, wanted):
        matches = exact[name] or caseless[name.casefold()]
        if not matches:
            raise ValueError(f"{reader.name} has no column {name!r}; its columns are {listing(names)}")
        if len(matches) > 1:
            raise ValueError(f"{reader.name} has {len(matches)} columns named {name!r}; rename all but one")
        if matches[0] in found:
            raise ValueError(f"column {names[matches[0]]!r} of {reader.name} is asked for twice")
        found[matches[0]] = name
    return list(found)


def listing(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:_LISTED_NAMES]))
    return listed if len(names) <= _LISTED_NAMES else f"{listed} and {len(names) - _LISTED_NAMES:,} more"
