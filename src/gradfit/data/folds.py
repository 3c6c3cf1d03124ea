"""Rows divided into folds for cross-validation, each compressed by itself in the one pass."""

import io
import json
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from gradfit.data.compressed import Compressed, compress_chunk
from gradfit.data.given import merged
from gradfit.data.rows import Rows
from gradfit.errors import MAX_FOLDS
from gradfit.support.checks import Seed, as_integer

Label: TypeAlias = str | float


class Divider:
    """Tells each row's fold, from a count, a label for each row, or the name of a column that holds those."""

    def __init__(self, folds: Any, seed: Seed) -> None:
        self.count = int(folds) if isinstance(folds, numbers.Integral) else None
        self.column = folds if isinstance(folds, str) else None
        self._seed, self._rows_seen = as_integer(seed), 0
        self._labels = None if self.count is not None or self.column else _checked_labels(folds)
        if self.count is not None and not 2 <= self.count <= MAX_FOLDS:
            raise ValueError(f"folds must be from 2 to {MAX_FOLDS:,}, not {folds!r}")

    def divided(self, chunks: Iterable[Rows]) -> Iterator[tuple[Rows, dict[Label, np.ndarray]]]:
        """Each chunk, without any column of labels, and the rows of each fold in it."""
        for chunk in chunks:
            rows, (names, codes) = _column_apart(chunk, self.column) if self.column else (chunk, self._codes(chunk))
            _check_count(len(names))
            self._rows_seen += len(rows)
            members = {name: np.flatnonzero(codes == code) for code, name in enumerate(names)}
            yield rows, {name: places for name, places in members.items() if len(places) or not len(rows)}
        if self._labels is not None and self._rows_seen != len(self._labels):
            raise ValueError(f"folds has {len(self._labels):,} labels, but there are {self._rows_seen:,} rows")

    def _codes(self, rows: Rows) -> tuple[list[Label], np.ndarray]:
        first, last = self._rows_seen, self._rows_seen + len(rows)
        if self.count is not None:
            return list(map(float, range(self.count))), _drawn(first, last, self.count, self._seed)
        assert self._labels is not None
        if rows.omissions.rows:
            raise ValueError("rows with missing values were left out, so the labels no longer match; name a column")
        if last > len(self._labels):
            raise ValueError(f"folds has {len(self._labels):,} labels, but there are more rows than that")
        return _coded(self._labels[first:last])


@dataclass(frozen=True)
class Folds:
    """`a + b` merges fold by fold."""

    parts: Mapping[Label, Compressed]

    @classmethod
    def of(cls, rows: Rows, members: Mapping[Label, np.ndarray], allowed_error: float) -> "Folds":
        try:
            parts = {name: compress_chunk(rows.lazily(places), allowed_error) for name, places in members.items()}
        except ValueError:
            rows.require_finite()  # which knows the row's true number
            raise
        return cls(
            {
                name: replace(part, omissions=rows.omissions) if not at else part
                for at, (name, part) in enumerate(parts.items())
            }
        )

    def __add__(self, other: "Folds") -> "Folds":
        parts = dict(self.parts)
        for name, part in other.parts.items():
            parts[name] = parts[name] + part if name in parts else part
        _check_count(len(parts))
        return Folds(parts)

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        parts = (np.frombuffer(part.to_bytes(), np.uint8) for part in self.parts.values())
        np.savez(buffer, *parts, names=json.dumps(list(self.parts)).encode())
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Folds":
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        names = json.loads(arrays["names"].item())
        return cls({name: Compressed.from_bytes(arrays[f"arr_{at}"].tobytes()) for at, name in enumerate(names)})


def complements(parts: list[Compressed]) -> tuple[Compressed, list[Compressed]]:
    """All the rows, and for each fold the rows of the others."""
    before, after = list(accumulate(parts)), list(accumulate(parts[:0:-1]))[::-1]
    others = [merged([*before[max(at - 1, 0) : at], *after[at : at + 1]]) for at in range(len(parts))]
    return before[-1], others


def check_folds(weights: Mapping[Label, float], count: int | None) -> None:
    names = weights if count is None else map(float, range(count))
    if empty := [name for name in names if not weights.get(name)]:
        shown = f"{empty[0]:g}" if isinstance(empty[0], float) else repr(empty[0])
        raise ValueError(f"fold {shown} is empty: it has no row of positive weight; use fewer folds")
    if len(weights) < 2:
        raise ValueError("folds must have two different labels at least")


def _drawn(first: int, last: int, count: int, seed: int) -> np.ndarray:
    """Each run of `count` rows goes round the folds from a random one. So they are even, whatever the chunks."""
    first_run = first // count
    generator = np.random.PCG64(seed).advance(first_run)
    starts = (generator.random_raw(-(-last // count) - first_run) % count).astype(np.int16)
    codes = (starts[:, None] + np.arange(count, dtype=np.int16)) % count
    return codes.ravel()[first - first_run * count :][: last - first]


def _checked_labels(given: Any) -> np.ndarray:
    labels = np.asarray(given)
    if labels.ndim != 1:
        raise ValueError(f"folds must be a count, a label for each row, or the name of a column; not {given!r}")
    if (labels != labels).any() or (labels.dtype == object and None in labels):
        raise ValueError("folds has a missing label")
    return labels if labels.dtype.kind in "biuf" else labels.astype(str)


def _coded(labels: np.ndarray) -> tuple[list[Label], np.ndarray]:
    names = np.unique(labels)
    codes = names.searchsorted(labels)  # several times quicker than `unique`'s own
    return [name if isinstance(name, str) else float(name) for name in names.tolist()], codes


def _column_apart(rows: Rows, name: str) -> tuple[Rows, tuple[list[Label], np.ndarray]]:
    """The column was read as one more feature."""
    features = () if rows.schema is None else rows.schema.features
    found = [column for column in features if column.name == name] or [
        column for column in features if column.name.casefold() == name.casefold()
    ]
    if not found or rows.schema is None:
        raise ValueError(f"folds names the column {name!r}, but the data has no such column of repeated labels")
    is_label = np.array([column is found[0] for column in features for _ in column.terms], bool)
    values = rows.X[:, is_label]
    if found[0].kind == "text":
        labels: Any = list(found[0].levels) or [""], (values @ np.arange(1, values.shape[1] + 1)).astype(int)
    else:
        labels = _coded(values[:, 0])
    schema = replace(rows.schema, features=tuple(column for column in features if column is not found[0]))
    return replace(rows.with_columns(~is_label), schema=schema), labels


def _check_count(count: int) -> None:
    if count > MAX_FOLDS:
        raise ValueError(f"folds has more than {MAX_FOLDS:,} different labels, and each would be a fold; group them")
