"""Sources whose columns have types: frames, arrays and Parquet files."""

import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from gradfit.data.tables.cells import BATCH_VALUES, MISSING, Cells, Chunk, Words, label


class Frame:
    """A pandas or polars frame, or a 2-D array. Rows count from 0, as they do in Python."""

    def __init__(self, frame: Any, name: str = "the frame") -> None:
        self.name, (self.rows, self.width) = name, frame.shape
        self.header = None if isinstance(frame, np.ndarray) else [label(name) for name in frame.columns]
        self._convert: Callable[[Any], Cells]
        if isinstance(frame, np.ndarray):
            self._columns, self._convert = list(np.asarray(frame).T), _array_cells
        elif hasattr(frame, "iloc"):
            self._columns, self._convert = [series.array for _, series in frame.items()], _pandas_cells
        else:
            self._columns, self._convert = frame.get_columns(), polars_cells

    def chunks(self, columns: Collection[int], numbers: Collection[int]) -> Iterator[Chunk]:
        step = _rows_per_chunk(columns)
        return (self.chunk(start, min(step, self.rows - start)) for start in range(0, self.rows, step))

    def chunk(self, start: int, rows: int) -> Chunk:
        def cells(column: int) -> Cells:
            try:
                return self._convert(self._columns[column][start : start + rows])
            except TypeError as error:
                name = self.header[column] if self.header else column
                raise ValueError(f"{self.name}: column {name!r} can't be fitted ({error})") from None

        return Chunk(rows, cells, lambda row: f"{self.name}, row {start + row}")


class ParquetFile:
    def __init__(self, path: str) -> None:
        import polars as pl

        self.name = path
        try:
            # The absolute path keeps polars from taking a name for a URL.
            self._scan = pl.scan_parquet(os.path.abspath(path), glob=False, hive_partitioning=False)
            self._names = self._scan.collect_schema().names()
        except (pl.exceptions.PolarsError, OSError) as error:
            raise self._unreadable(error) from None
        self.header: list[str] | None = [
            "" if name == "__index_level_0__" else label(name) for name in self._names
        ]
        self.width = len(self._names)

    def chunks(self, columns: Collection[int], numbers: Collection[int]) -> Iterator[Chunk]:
        import polars as pl

        order, start = {column: at for at, column in enumerate(columns)}, 0

        def chunk(frame: Any, start: int) -> Chunk:
            cells = Frame(frame, self.name).chunk(0, frame.height).cells
            return Chunk(frame.height, lambda column: cells(order[column]), partial(place, start))

        def place(start: int, row: int) -> str:
            return f"{self.name}, row {start + row}"

        try:
            for frame in self._scan.select(pl.nth(list(order))).collect_batches(
                chunk_size=_rows_per_chunk(order)
            ):
                yield chunk(frame, start)
                start += frame.height
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: BaseException) -> ValueError:
        return ValueError(f"can't read {self.name} as Parquet: {str(error).partition(chr(10))[0]}")


def polars_cells(series: Any, numbers: bool = False, decimal_comma: bool = False) -> Cells:
    import polars as pl

    dtype = series.dtype
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return (series if dtype == pl.Float64 else series.cast(pl.Float64)).to_numpy()
    if dtype in (pl.Date, pl.Datetime, pl.Duration):
        return _array_cells(series.to_numpy())
    if dtype not in (pl.String, pl.Categorical, pl.Enum):
        raise TypeError(f"its type is {dtype}")
    text = series.cast(pl.String).fill_null("")
    if numbers:  # spares a Python string for each cell, unless one is at fault
        plain = text.str.strip_chars()
        if decimal_comma:
            plain = plain.str.replace_many([",", "."], [".", ","])
        values = plain.cast(pl.Float64, strict=False)
        if plain.filter(values.is_null()).str.to_lowercase().is_in(MISSING).all():
            return values.to_numpy()
    labels = text.unique(maintain_order=True)
    codes = text.cast(pl.Enum(labels)).to_physical().to_numpy()
    return Words(codes, labels.to_list(), dtype != pl.String, decimal_comma)


def _pandas_cells(array: Any) -> Cells:
    kind = array.dtype.kind
    if kind in "biuf":
        return array.to_numpy(float, na_value=np.nan) if hasattr(array, "_mask") else np.asarray(array, float)
    if kind in "mM":
        return _array_cells(array.to_numpy(f"{kind}8[us]"))
    codes, values = array.factorize()
    if kind == "c" or any(isinstance(value, list | dict | np.ndarray) for value in values[:1]):
        raise TypeError(f"its type is {array.dtype}")
    labels = [*map(label, values.tolist()), ""]
    return Words(codes % len(labels), labels, array.dtype == "category")


def _array_cells(array: np.ndarray) -> Cells:
    if array.dtype.kind == "m":
        return array / np.timedelta64(1, "D")
    if array.dtype.kind == "c":
        raise TypeError(f"its type is {array.dtype}")
    if array.dtype.kind in "biufM":
        return array
    labels, codes = np.unique([label(value) for value in array.tolist()], return_inverse=True)
    return Words(codes, labels.tolist())


def _rows_per_chunk(columns: Collection[int]) -> int:
    return max(1, BATCH_VALUES // max(4, len(columns)))
