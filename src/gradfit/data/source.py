"""The one interface that a solver has to its data: in memory, in a stream, compressed, or spread over processes."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from gradfit.data.byte_products import has_byte_instructions
from gradfit.data.compressed import Compressed, compress_chunk
from gradfit.data.devices import placed_like
from gradfit.data.given import merged
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import NO_TERMS
from gradfit.data.streams import Stream, in_background
from gradfit.linalg import as_key
from gradfit.methods.batches import DEFAULT_BATCH
from gradfit.support.programs import compiled

_WEIGHT_ROUNDING = 1e-9


class Subset(NamedTuple):
    """Rows that stand for others: all of them, or a random sample whose weights make up for the rest."""

    values: np.ndarray  # [X y]
    weights: np.ndarray  # (rows,)
    is_whole: bool = True

    def within(self, most: int) -> "Subset":
        """Equal rows are merged first, since counts and indicators repeat."""
        if len(self.weights) <= most:
            return self
        if self.is_whole:
            keys = (self.values * np.random.default_rng(0).standard_normal(self.values.shape[1])).sum(axis=1)
            order = keys.argsort()
            values = self.values[order]
            firsts = np.flatnonzero(np.append(True, (values[1:] != values[:-1]).any(axis=1)))
            self = Subset(values[firsts], np.add.reduceat(self.weights[order], firsts))
        places, weights = drawn(self.weights, most)
        return Subset(self.values[places], weights, self.is_whole and len(places) == len(self.weights))


@dataclass(frozen=True)
class Found:
    """What a pass gathers. `a + b` adds the sums, and joins the subsets up to a size."""

    sums: np.ndarray
    subset: Subset | None = None
    most: int = 0

    def __add__(self, other: "Found") -> "Found":
        if self.subset is None or other.subset is None:
            return Found(self.sums + other.sums)
        parts = (self.subset, other.subset)
        joined = Subset(
            values=np.concatenate([part.values for part in parts]),
            weights=np.concatenate([part.weights for part in parts]),
            is_whole=all(part.is_whole for part in parts),
        )
        # Thinning waits until there is twice enough, or each small chunk would copy all that was kept.
        return Found(
            self.sums + other.sums,
            joined.within(self.most) if len(joined.weights) > 2 * self.most else joined,
            self.most,
        )

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, self.sums, self.most, *(self.subset or ()))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Found":
        sums, most, *subset = np.load(io.BytesIO(data), allow_pickle=False).values()
        return cls(sums, Subset(subset[0], subset[1], bool(subset[2])) if subset else None, int(most))


class Shape(NamedTuple):
    """All that the choice of route may know of the data.

    Only mini-batches see a "stream", and know it by its first rows. For other fits a stream is "compressed" already.
    """

    kind: Literal["dense", "sparse", "device", "compressed", "stream"]  # "dense" is an array in host memory
    rows: int  # of positive weight
    features: int
    nonzeros: int = 0  # of a sparse matrix
    length: int = 0  # with the rows of no weight
    is_exact: bool = False  # whether compressed rows came from QR
    is_rereadable: bool = True
    is_uneven: bool = False  # whether a stream has levels or weights
    multiplies_bytes: bool = True  # whether the processor has instructions for that


@dataclass(frozen=True)
class Source:
    data: Any  # this process's rows or stream; None if they can't be read again
    whole: Any = None  # all the rows compressed, where they have been
    is_distributed: bool = False
    progress: bool | None = None
    target: int = 0  # that a pass sees

    @classmethod
    def of(cls, data: Rows | Compressed) -> "Source":
        return cls(data) if isinstance(data, Rows) else cls(None, data)

    @property
    def again(self) -> Rows | Stream | None:
        """All the rows, if this process can read them again."""
        return None if self.is_distributed else self.data

    @property
    def in_memory(self) -> Rows | None:
        return self.again if isinstance(self.again, Rows) else None

    @property
    def described(self) -> Rows | Compressed:
        """Which has the columns' names, and what was left out."""
        return self.whole or self.data

    @cached_property
    def shape(self) -> Shape:
        """It also refuses what no route can fit."""
        data, whole = self.data, self.whole
        if whole:
            require_terms(whole)
            return Shape("compressed", whole.rows, whole.features, is_exact=not whole.rounding)
        if isinstance(data, Stream):
            first = (head := data.head(4 * DEFAULT_BATCH))[0]
            has_levels = first.schema is not None and any(column.kind == "text" for column in first.schema.features)
            is_uneven, length = has_levels or first.weights is not None, sum(map(len, head))
            return Shape("stream", first.used, first.features, 0, length, False, data.rereadable, is_uneven)
        if not data.used:
            raise ValueError("every weight is zero" if len(data) else "there are no rows to fit")
        if is_sparse(data.X):
            return Shape("sparse", data.used, data.features, data.X.nnz, len(data))
        shape = Shape("dense" if data.on_host else "device", data.used, data.features, length=len(data))
        return shape._replace(multiplies_bytes=not data.on_host or has_byte_instructions())

    def compressed(self) -> "Source":
        return self if self.whole else replace(self, whole=compress_chunk(self.data))

    def total(self, look: Callable[[Rows], Found]) -> Found:

        def weighed(rows: Rows) -> Found:
            found = look(rows)
            return replace(found, sums=np.append(found.sums, rows.weight / self.whole.weight))

        each = in_background if isinstance(self.data, Stream) else map
        parts = each(weighed, self._chunks())
        if self.is_distributed:
            from gradfit.data import hosts

            found: Found = hosts.merged_across_hosts(iter(parts), Found)
        else:
            found = merged(parts)
        if not abs(found.sums[-1] - 1) < _WEIGHT_ROUNDING:
            raise ValueError("the rows changed between two passes over them")
        return Found(found.sums[:-1], found.subset and found.subset.within(found.most))

    def sample(self, size: int) -> Subset:
        def look(rows: Rows) -> Found:
            places, weights = _drawn_rows(rows, size)
            X, y, _ = rows.lazily(places).block(0, len(places))
            subset = Subset(np.hstack([X, y], dtype=np.float64), weights / self.whole.weight, len(places) == rows.used)
            return Found(np.zeros(0), subset, size)

        subset = self.total(look).subset
        assert subset is not None
        return subset

    def _chunks(self) -> Iterator[Rows]:
        chunks: Any = self.data.watched(self.progress) if isinstance(self.data, Stream) else filter(None, [self.data])
        for chunk in chunks:
            rows = chunk.recoded(self.whole.schema)
            if rows.width != self.whole.width:
                raise ValueError("the rows changed between two passes over them")
            if rows.y.shape[1] > 1:
                rows = replace(rows, y=rows.y[:, self.target : self.target + 1])
            if rows.used:
                yield rows


def require_terms(whole: Compressed) -> None:
    """A stream's levels are known only once it is compressed."""
    if not (whole.rows and whole.features):
        raise ValueError(NO_TERMS if whole.rows else "there are no rows of positive weight to fit")


def _drawn_rows(rows: Rows, most: int) -> tuple[np.ndarray, np.ndarray]:
    """As `drawn`, but the host does nothing for each row unless the weights lie there."""
    if rows.weights is None:
        places = np.sort(np.random.default_rng(len(rows)).choice(len(rows), min(most, len(rows)), replace=False))
        return places, np.full(len(places), len(rows) / len(places))
    if not isinstance(rows.weights, jax.Array) or len(rows) <= most:
        return drawn(np.asarray(rows.weights[:, 0], float), most)
    priorities, places, weights = jax.device_get(_highest_priorities(most + 1, placed_like(rows.weights, rows.weights)))
    kept = np.flatnonzero(priorities > priorities[-1])
    return places[kept], np.maximum(weights[kept], priorities[-1])


@partial(compiled, static=1)
def _highest_priorities(count: int, weights: jax.Array) -> tuple[jax.Array, ...]:
    weights = weights[:, 0].astype(np.float64)
    uniform = jax.random.uniform(as_key(np.zeros(2, np.uint32)), weights.shape)
    priorities, places = jax.lax.top_k(weights / (1 - uniform), count)
    return priorities, places, weights[places]


def drawn(weights: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Priority sampling (Duffield, Lund and Thorup, 2007): places, and weights that keep every sum unbiased.

    The draw depends on the weights alone, so that every process makes the same one.
    """
    if np.count_nonzero(weights) <= most:
        return np.flatnonzero(weights), weights[weights > 0]
    generator = np.random.default_rng([len(weights), int(weights.sum().view(np.uint64))])
    priorities = weights / (1 - generator.random(len(weights)))
    threshold = np.partition(priorities, -most - 1)[-most - 1]
    places = np.flatnonzero(priorities > threshold)
    return places, np.maximum(weights[places], threshold)
