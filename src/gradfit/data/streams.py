"""Rows that arrive in chunks."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce

import numpy as np

from gradfit.data.compressed import Compressed
from gradfit.data.compression import compress_chunk
from gradfit.data.rows import Rows
from gradfit.data.schema import Schema, merged_schema
from gradfit.limits import MAX_LOADED_BYTES
from gradfit.progress import progress_bar

_GROUP_VALUES = 2**20


class Stream:
    """Chunks of rows, grouped so that none is too small to be worth a factor of its own."""

    def __init__(self, read: Callable[[], Iterable[Rows]], rereadable: bool, total: int | None = None) -> None:
        self.rereadable = rereadable
        self._read, self._total = read, total
        self._begun: Iterator[Rows] | None = None

    def __iter__(self) -> Iterator[Rows]:
        groups, self._begun = self._begun or _grouped(self._read()), None
        return groups

    def in_schema(self, schema: Schema | None) -> "Stream":
        """The same rows, with every chunk in the columns of the finished fit."""
        return Stream(lambda: (rows.recoded(schema) for rows in self), self.rereadable, self._total)

    def whole_if_small(self) -> Rows | None:
        """All the rows if they make one group. Otherwise what was read is kept for the first pass."""
        groups = iter(self)
        head = list(itertools.islice(groups, 2))
        if len(head) == 1:
            return head[0]
        self._begun = itertools.chain((head.pop(0) for _ in range(len(head))), groups)
        return None

    def compressed_parts(self, progress: bool | None) -> Iterator[Compressed]:
        """Each group is compressed in the background while the next is read.

        Reading stays in the caller's thread, since a source such as a database cursor may belong to it.
        """
        with ThreadPoolExecutor(1) as pool, progress_bar(progress, "rows", self._total) as report:
            pending, done = None, 0
            for rows in self:
                previous, pending = pending, pool.submit(compress_chunk, rows)
                if previous is not None:
                    yield previous.result()
                done += len(rows)
                report(done, "")
            if pending is not None:
                yield pending.result()

    def load(self) -> Rows:
        """Every row in memory, for a method that revisits them at each step."""
        parts, values = [], 0
        for rows in self:
            parts.append(rows)
            values += rows.values
            if 8 * values > MAX_LOADED_BYTES:
                raise ValueError(
                    f"this needs the rows in memory, and they pass the limit of {MAX_LOADED_BYTES / 2**30:g} GiB; "
                    "pass arrays, or fit the squared loss without mini-batches, which takes one pass"
                )
        if not parts:
            raise ValueError("there are no rows to fit")
        return _joined(parts)


def _grouped(chunks: Iterable[Rows]) -> Iterator[Rows]:
    waiting: list[Rows] = []
    count = 0
    for rows in chunks:
        if waiting and not (isinstance(rows.X, np.ndarray) and isinstance(waiting[0].X, np.ndarray)):
            yield _joined(waiting)
            waiting, count = [], 0
        waiting.append(rows)
        count += len(rows)
        # Merging two factors costs about as much as compressing four rows for each column.
        if count * (rows.features + 1) >= _GROUP_VALUES and count >= min(8 * rows.features, 2**25 // rows.features):
            yield _joined(waiting)
            waiting, count = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    schema = reduce(merged_schema, (rows.schema for rows in parts))
    blocks = [rows.recoded(schema).block(0, len(rows)) for rows in parts]
    X, y = (np.concatenate([block[index] for block in blocks]) for index in (0, 1))
    weights = None
    if any(rows.weights is not None for rows in parts):
        weights = np.concatenate([np.ones((len(y), 1)) if w is None else w for _, y, w in blocks])
    omissions = reduce(operator.add, (rows.omissions for rows in parts))
    return replace(parts[0], X=X, y=y, weights=weights, schema=schema, omissions=omissions)
