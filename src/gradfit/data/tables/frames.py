"""Sources whose columns have types: frames, arrays and Parquet files."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradfit.data.schema import IN_A_FIT
from gradfit.data.tables.cells import BATCH_VALUES, Cells, Chunk, Reader, TextCells, label, text_cells

_PARQUET_BUFFER = 2**16  # bytes for each column


class FrameReader(Reader):
    """A pandas or polars frame, or a 2-D array. Rows count from 0, as they do in Python."""

    index: Collection[int] = ()

    def __init__(self, frame: Any, name: str = "the frame", decimal_comma: bool | None = None) -> None:
        self.name, (self.rows, self.width), self.decimal_comma = name, frame.shape, decimal_comma
        self.header = None if isinstance(frame, np.ndarray) else [label(name) for name in frame.columns]
        if isinstance(frame, np.ndarray):
            self._columns = list(np.asarray(frame).T)
        elif hasattr(frame, "iloc"):
            self._columns = [series.array for _, series in frame.items()]
        else:
            self._columns = frame.get_columns()

    def chunks(self, kinds: Mapping[int, str]) -> Iterator[Chunk]:
        step = _rows_per_chunk(len(kinds))
        return (self.chunk(start, min(step, self.rows - start)) for start in range(0, self.rows, step))

    def chunk(self, start: int, rows: int) -> Chunk:
        return _chunk(self, self.header, start, rows, lambda column: self._columns[column][start : start + rows])


class NpyFile(Reader):
    decimal_comma = None
    index: Collection[int] = ()

    def __init__(self, path: str) -> None:
        self.name = path
        self.header: list[str] | None = None
        self._rows, self.width = self._map().shape

    def chunks(self, kinds: Mapping[int, str]) -> Iterator[Chunk]:
        step = _rows_per_chunk(self.width)
        for start in range(0, self._rows, step):  # a map of its own lets go of each chunk's pages
            block = np.asarray(self._map()[start : start + step])
            yield _chunk(self, None, start, len(block), block.T.__getitem__)

    def _map(self) -> np.ndarray:
        try:
            array = np.lib.format.open_memmap(self.name, mode="r")
        except (ValueError, OSError) as error:
            raise ValueError(f"can't read {self.name} as a NumPy array: {error}") from None
        if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
            raise ValueError(f"{self.name} must hold a 2-D array of numbers, not {array.dtype} {array.shape}")
        return array if array.ndim == 2 else array[:, None]


class ParquetFile(Reader):
    def __init__(self, path: str, decimal_comma: bool | None) -> None:
        self.name, self.decimal_comma = path, decimal_comma
        with self._opened() as file:
            self._names, metadata = file.schema_arrow.names, file.metadata.metadata
        index, self._categorical = _pandas_notes(metadata)
        self.header: list[str] | None = ["" if name == "__index_level_0__" else label(name) for name in self._names]
        self.width = len(self._names)
        self.index: Collection[int] = {column for column, name in enumerate(self._names) if name in index}

    def chunks(self, kinds: Mapping[int, str]) -> Iterator[Chunk]:
        import polars as pl

        names, start = [self._names[column] for column in kinds], 0
        with self._opened() as file:
            for batch in file.iter_batches(_rows_per_chunk(len(kinds)), columns=names):
                columns = {
                    at: _as_category(series, batch[name]) if name in self._categorical else series
                    for at, name, series in zip(
                        kinds, names, pl.DataFrame(_for_polars(batch.select(names))), strict=True
                    )
                }
                header = {at: label(series.name) for at, series in columns.items()}
                yield _chunk(self, header, start, len(batch), columns.__getitem__)
                start += len(batch)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import polars as pl
        import pyarrow as pa
        from pyarrow import parquet

        try:
            # An open file can't be taken for a URL. With a buffer, a row group of any size is read in pieces.
            # In nanoseconds, Spark's timestamps would wrap around after the year 2262.
            with pa.OSFile(self.name) as file:
                yield parquet.ParquetFile(
                    file,
                    buffer_size=_PARQUET_BUFFER,
                    pre_buffer=False,
                    coerce_int96_timestamp_unit="us",
                    page_checksum_verification=True,
                )
        except (pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise ValueError(f"can't read {self.name} as Parquet: {str(error).partition(chr(10))[0]}") from None


def _chunk(source: Reader, header: Any, first_row: int, rows: int, stored: Callable[[int], Any]) -> Chunk:
    """`stored` gives a column as NumPy, pandas or polars holds it. `header`, if any, gives its name."""

    def cells(column: int) -> Cells:
        values = stored(column)
        try:
            if isinstance(values, np.ndarray):
                return _array_cells(values)
            found = _pandas_cells(values) if hasattr(values, "factorize") else polars_cells(values)
            return found._replace(decimal_comma=source.decimal_comma) if isinstance(found, TextCells) else found
        except TypeError as error:
            name = header[column] if header else column
            raise ValueError(
                f"{source.name}: column {name!r} can't be fitted ({error}){IN_A_FIT}name it in exclude"
            ) from None

    return Chunk(rows, cells, lambda row: f"{source.name}, row {first_row + row}", stored)


def _for_polars(batch: Any) -> Any:
    """polars knows neither a zone that is only an offset, nor the widest decimals. Times are stored in UTC anyway."""
    import pyarrow as pa

    def plain(kind: Any) -> Any:
        if pa.types.is_timestamp(kind):
            return pa.timestamp(kind.unit)
        return pa.float64() if pa.types.is_decimal256(kind) else kind

    return batch.cast(pa.schema([field.with_type(plain(field.type)) for field in batch.schema]))


def _pandas_notes(metadata: dict[bytes, bytes]) -> tuple[set[str], set[str]]:
    """The index columns and the categorical ones, which pandas writes as plain columns and notes on the side."""
    try:
        notes = json.loads(metadata[b"pandas"])
        index = {name for name in notes["index_columns"] if isinstance(name, str)}  # a range takes no column
        return index, {column["field_name"] for column in notes["columns"] if column["pandas_type"] == "categorical"}
    except (KeyError, TypeError, ValueError):
        return set(), set()


def _as_category(series: Any, stored: Any) -> Any:
    """With the labels that the levels have in a pandas frame. The file holds their order only if they are text."""
    import polars as pl

    if series.dtype in (pl.Categorical, pl.Enum):
        return series.cast(pl.String).cast(pl.Enum(stored.dictionary.to_pylist()))
    values = series.unique()
    return series.replace_strict(values, [*map(label, values)], return_dtype=pl.String).cast(pl.Categorical)


def polars_cells(
    series: Any, kind: str = "text", decimal_comma: bool | None = None, missing: Collection[str] = ()
) -> Cells:
    import polars as pl

    dtype = series.dtype
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return (series if dtype.is_float() else series.cast(pl.Float64)).to_numpy()
    if dtype in (pl.Date, pl.Datetime, pl.Duration):
        return _array_cells(series.to_numpy())
    if dtype not in (pl.String, pl.Categorical, pl.Enum):
        raise TypeError(f"its type is {dtype}")
    text = series.cast(pl.String).fill_null("")
    if kind in ("number", "date"):  # spares a Python string for each cell, unless one is unusual
        plain = text.str.strip_chars()
        if decimal_comma and kind == "number":
            plain = plain.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
        if kind == "number":
            values = plain.cast(pl.Float64, strict=False)
        else:
            form = "%Y-%m-%dT%H:%M:%S%.f" if ":" in plain[0] else "%Y-%m-%d"
            values = plain.str.replace(" ", "T").str.to_datetime(form, time_unit="us", strict=False)
            values = values.set(values.dt.year().fill_null(0) < 1000, None)  # 24-01-15 is not ISO
        if text.filter(values.is_null()).str.strip_chars().str.to_lowercase().is_in([*missing]).all():
            return values.to_numpy()
    order = tuple(map(label, dtype.categories)) if dtype == pl.Enum else ()
    labels = text.unique(maintain_order=True)
    codes = text.cast(pl.Enum(labels)).to_physical().to_numpy()
    return TextCells(codes, labels.to_list(), categorical=dtype != pl.String, decimal_comma=decimal_comma, order=order)


def _pandas_cells(array: Any) -> Cells:
    kind = array.dtype.kind
    if kind in "biuf":
        # A float's width tells its rounding.
        dtype = getattr(array.dtype, "numpy_dtype", None) if kind == "f" else float
        return array.to_numpy(dtype, na_value=np.nan) if hasattr(array, "_mask") else np.asarray(array, dtype)
    if kind in "mM":
        times, present = np.full(len(array), "NaT", f"{kind}8[us]"), ~array.isna()  # Arrow's null dates don't convert
        times[present] = array[present].to_numpy(times.dtype)
        return _array_cells(times)
    codes, values = array.factorize()
    if kind == "c":
        raise TypeError(f"its type is {array.dtype}")
    labels = [*map(label, values.tolist()), ""]
    order = tuple(map(label, getattr(array, "categories", ())))
    return TextCells(codes % len(labels), labels, categorical=array.dtype == "category", order=order)


def _array_cells(array: np.ndarray) -> Cells:
    if array.dtype.kind == "m":
        return array / np.timedelta64(1, "D")
    if array.dtype.kind == "c":
        raise TypeError(f"its type is {array.dtype}")
    if array.dtype.kind in "biufM":
        return array
    return text_cells([label(value) for value in array.tolist()])


def _rows_per_chunk(columns: int) -> int:
    return max(1, BATCH_VALUES // max(4, columns))  # with very few columns, each row's own overhead counts
