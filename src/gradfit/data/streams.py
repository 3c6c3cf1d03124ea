"""Rows that arrive in chunks."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce

import numpy as np

from gradfit.data.compressed import Compressed, compress_chunk
from gradfit.data.rows import Rows
from gradfit.data.schema import NO_TERMS, Schema, merged_schema
from gradfit.errors import MAX_COLUMNS, MAX_LOADED_BYTES, check_factor_size
from gradfit.linalg import Value
from gradfit.methods.batches import DEFAULT_BATCH
from gradfit.support.jax_settings import Item
from gradfit.support.output import progress_bar

_GROUP_VALUES = 2**20  # fewer are compressed so quickly that the overhead of each group would show
_ROWS_PER_COLUMN = 8  # merging two factors costs about as much as compressing four rows for each column
_MOST_GROUP_VALUES = 2**25  # 256 MB, however wide the rows
_MODERATE_VALUES = 2**25  # up to here, mini-batches are drawn from all of a stream's rows
_WINDOW_VALUES = 2**21  # and past it from this many at a time: 16 MB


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

    def head(self, rows: int) -> list[Rows]:
        """The first groups, with this many rows if there are so many. They are kept for the first pass."""
        head = self._peeked(lambda extent, _: extent.rows >= rows)[0]
        if not head:
            raise ValueError("there are no rows to fit")
        return head

    def whole_if_small(self) -> Rows | None:
        """All the rows if they make one group. Otherwise what was read is kept for the first pass.

        Rows of a single level have no terms, and can only be compressed, to be merged with others.
        """
        head = self._peeked(lambda _, groups: groups > 1)[0]
        if len(head) != 1 or not head[0].features:
            return None
        self._begun = None
        return head[0]

    def whole_if_moderate(self) -> Rows | None:
        """All the rows, if they take little memory. Otherwise what was read is kept for the first pass."""
        is_large = self._peeked(lambda extent, _: max(extent.rows, self._total or 0) * extent.width > _MODERATE_VALUES)[
            1
        ]
        return None if is_large else self.load()

    def _peeked(self, is_enough: Callable[["_Size", int], bool]) -> tuple[list[Rows], bool]:
        """Groups until their size and their number are enough, and whether they came to be."""
        groups, head, size, has_enough = iter(self), [], _Size(), False
        for rows in groups:
            head.append(rows)
            size.add(rows)
            if has_enough := is_enough(size, len(head)):
                break
        waiting = head.copy()  # each is let go as it is read
        self._begun = itertools.chain((waiting.pop(0) for _ in range(len(waiting))), groups)
        return head, has_enough

    def windows(self, batch_size: int | None) -> Iterator[Rows]:
        """The rows in dense parts of whole batches, whatever their chunks were. Only the last may be shorter."""
        waiting: list[Rows] = []
        size = filled = 0
        for rows in _within_column_limit(self, self._total):
            size, start = size or _window_rows(rows, int(batch_size or DEFAULT_BATCH)), 0
            while not start or start < len(rows):
                waiting.append(rows.part(start, start + size - filled))
                start, filled = start + size - filled, filled + len(waiting[-1])
                if filled == size:
                    yield _joined(waiting)
                    waiting, filled = [], 0
        if waiting:
            yield _joined(waiting)

    def compressed_parts(self, progress: bool | None) -> Iterator[Compressed]:
        return in_background(compress_chunk, self.watched(progress))

    def watched(self, progress: bool | None) -> Iterator[Rows]:
        """The groups, for compressing, with a progress bar."""
        with progress_bar(progress, "rows", self._total) as report:
            done = 0
            for rows in _within_column_limit(self, self._total):
                yield rows
                done += len(rows)
                report(done, "")

    def load(self) -> Rows:
        """Every row in memory, for a method that revisits them at each step."""
        parts, extent = [], _Size()
        for rows in self:
            parts.append(rows)
            extent.add(rows)
            if 8 * extent.rows * extent.width > MAX_LOADED_BYTES:
                raise ValueError(
                    f"this needs the rows in memory, and they pass the limit of {MAX_LOADED_BYTES / 2**30:g} GiB; "
                    "pass arrays. The default method streams, unless another loss comes with l1, bounds or validation"
                )
        if not parts:
            raise ValueError("there are no rows to fit")
        if not extent.features:
            raise ValueError(NO_TERMS)
        return _joined(parts)


def in_background(work: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """Each item is worked on while the next is read.

    Reading stays in the caller's thread, since a source such as a database cursor may belong to it.
    """
    with ThreadPoolExecutor(1) as pool:
        pending = None
        for item in items:
            previous, pending = pending, pool.submit(work, item)
            if previous is not None:
                yield previous.result()
        if pending is not None:
            yield pending.result()


class _Size:
    """The shape that some chunks would have if they were joined. Each may bring levels that the others lack."""

    def __init__(self) -> None:
        self.rows = self.features = self.width = 0
        self._schema: Schema | None = None

    def add(self, rows: Rows) -> None:
        self._schema = merged_schema(self._schema or rows.schema, rows.schema)
        self.rows += len(rows)
        self.features = len(self._schema.terms) if self._schema else rows.features
        self.width = self.features + rows.y.shape[1]


def _worth_a_factor(shape: Rows | _Size) -> int:
    """A number of rows."""
    return min(_ROWS_PER_COLUMN * shape.features, _MOST_GROUP_VALUES // shape.width)


def _window_rows(rows: Rows, batch_size: int) -> int:
    size = max(_WINDOW_VALUES // rows.width, _worth_a_factor(rows))
    return max(size // batch_size, 1) * batch_size


def _within_column_limit(groups: Iterable[Rows], total: int | None) -> Iterator[Rows]:
    """Past the limit only a few rows can be compressed, so those wait until it is known that no more come."""
    waiting, extent = [], _Size()
    for rows in groups:
        waiting.append(rows)
        extent.add(rows)
        check_factor_size(total or extent.rows, extent.features)
        if extent.features <= MAX_COLUMNS:
            yield waiting.pop()
    yield from waiting


def _grouped(chunks: Iterable[Rows]) -> Iterator[Rows]:
    waiting: list[Rows] = []
    extent = _Size()
    for rows in chunks:
        if waiting and not (isinstance(rows.X, np.ndarray) and isinstance(waiting[0].X, np.ndarray)):
            yield _joined(waiting)
            waiting, extent = [], _Size()
        waiting.append(rows)
        extent.add(rows)
        if extent.rows * extent.width >= _GROUP_VALUES and extent.rows >= _worth_a_factor(extent):
            yield _joined(waiting)
            waiting, extent = [], _Size()
    if waiting:
        yield _joined(waiting)


def _joined(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    schema = reduce(merged_schema, (rows.schema for rows in parts))
    parts = [rows.recoded(schema) for rows in parts]
    blocks = [rows.block(0, len(rows)) for rows in parts]
    X, y = (np.concatenate([block[index] for block in blocks]) for index in (0, 1))
    weights = None
    if any(rows.weights is not None for rows in parts):
        weights = np.concatenate([np.ones((len(y), 1)) if w is None else w for _, y, w in blocks])
    omissions = reduce(operator.add, (rows.omissions for rows in parts))
    precision = reduce(np.maximum, (rows.column_precision for rows in parts))
    return replace(parts[0], X=X, y=y, weights=weights, omissions=omissions, given_precision=precision)
