"""Any number of rows, reduced to what least squares needs of them: by Cholesky where that is safe, else by QR."""

import io
import json
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import jax
import numpy as np

from gradfit.data.blocks import fold, one_blas_thread, shifted
from gradfit.data.devices import MOST_HOST_COLUMNS, bands, on_device
from gradfit.data.moments import Moments, column_moments, column_resolution, second_moments, whitened_moments
from gradfit.data.rows import Rows
from gradfit.data.schema import Omissions, Schema, merged_schema
from gradfit.errors import check_factor_size
from gradfit.linalg import Array, namespace, plain_norms
from gradfit.linalg.factor import CORRECTABLE_ERROR, FINAL_ERROR, Cholesky, Factor, amplification, by_cholesky, by_qr
from gradfit.support.jax_settings import own_settings
from gradfit.support.programs import compiled

_ARRAYS = ("origin", "offset", "factor", "resolution")
_RESIDUAL_DIGITS = 1e10  # a mean squared residual this many times the factor's rounding has ten digits
_WHITENED_VALUES = 2**16  # with fewer, QR is as quick
_SAMPLE_ROWS, _SAMPLED_ROWS = 8, 200  # for each column: in a sample, and in the least data that is worth one
_LIGHT_COLUMNS = range(65, 1025)  # here NumPy's and SciPy's BLAS threads hinder each other more than they help


@dataclass(frozen=True, eq=False)
class Compressed:
    """The means of [X y] and the triangular factor of their covariance. `a + b` stands for the rows of both."""

    origin: np.ndarray = field(repr=False)  # near the means; apart from `offset`, so large ones merge exactly
    offset: np.ndarray = field(repr=False)
    factor: np.ndarray = field(repr=False)  # at most n + 1 rows
    features: int
    rows: int  # of positive weight
    weight: float
    rounding: float = field(repr=False)  # relative error in the covariance from Gram products; 0 from QR or whitening
    resolution: np.ndarray = field(repr=False)  # the relative rounding that X came with, in all or by column
    schema: Schema | None = field(repr=False)
    omissions: Omissions = field(repr=False)
    inverse: Any = field(default=None, repr=False)  # of the factor's X part, if already known

    @property
    def mean(self) -> np.ndarray:
        return self.origin + self.offset

    @property
    def width(self) -> int:
        """The columns of [X y]."""
        return len(self.origin)

    def as_factor(self) -> Factor:
        return Factor(
            features=self.features,
            mean=self.mean,
            triangle=self.factor,
            rows=float(self.rows),
            rounding=self.rounding,
            resolution=self.resolution,
            inverse=self.inverse,
        )

    def __add__(self, other: "Compressed") -> "Compressed":
        if not isinstance(other, Compressed):
            return NotImplemented
        schema = merged_schema(self.schema, other.schema)
        check_factor_size(len(self.factor) + len(other.factor), len(schema.terms) if schema else self.features)
        a, b = self.recoded(schema), other.recoded(schema)
        if (a.features, len(a.origin)) != (b.features, len(b.origin)):
            raise ValueError(
                f"the parts have different columns: {a.features} in X and {len(a.origin) - a.features} in y, "
                f"against {b.features} and {len(b.origin) - b.features}"
            )
        if a.weight < b.weight:  # the heavier part's origin is the nearer to the new means
            a, b = b, a
        weight = a.weight + b.weight
        share_a, share_b = (a.weight / weight, b.weight / weight) if weight else (1.0, 0.0)
        gap = (b.origin - a.origin) + (b.offset - a.offset)
        stacked = np.vstack([share_a**0.5 * a.factor, share_b**0.5 * b.factor, (share_a * share_b) ** 0.5 * gap])
        return Compressed(
            origin=a.origin,
            offset=a.offset + share_b * gap,
            factor=by_qr(stacked, a.features),
            features=a.features,
            rows=a.rows + b.rows,
            weight=weight,
            rounding=max(a.rounding, b.rounding),
            resolution=np.maximum(a.resolution, b.resolution),
            schema=schema,
            omissions=self.omissions + other.omissions,
        )

    def __radd__(self, other: Any) -> "Compressed":
        return self if other == 0 else NotImplemented  # for sum()

    def without_intercept(self) -> "Compressed":
        """In the columns that a fit with no intercept takes."""
        return self.in_schema(self.schema and self.schema.without_intercept())

    def in_schema(self, schema: Schema | None) -> "Compressed":
        """In these columns, with a triangular factor again."""
        recoded = self.recoded(schema)
        if recoded is self:
            return self
        return replace(recoded, factor=by_qr(recoded.factor, recoded.features), inverse=None)

    def to_bytes(self) -> bytes:
        """For the exchange between processes; not a file format."""
        header = asdict(replace(self, inverse=None))
        arrays = {name: header.pop(name) for name in _ARRAYS}
        buffer = io.BytesIO()
        np.savez(buffer, header=json.dumps(header).encode(), **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Compressed":
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        header = json.loads(arrays["header"].item())
        header.update(schema=Schema.from_dict(header["schema"]), omissions=Omissions(**header["omissions"]))
        return cls(**header, **{name: arrays[name] for name in _ARRAYS})

    def recoded(self, schema: Schema | None) -> "Compressed":
        own, n = self.schema, self.features
        if own is None or schema is None or own == schema:
            return self

        def recode(values: np.ndarray, ones: float) -> np.ndarray:
            return np.hstack([own.recode(values[:, :n], schema, ones), values[:, n:]])

        origin, offset = recode(self.origin[None], 1)[0], recode(self.offset[None], 0)[0]
        factor, resolution = recode(self.factor, 0), own.recode_precision(self.resolution, schema)
        columns: dict[str, Any] = {"features": len(schema.terms), "schema": schema, "resolution": resolution}
        return replace(self, origin=origin, offset=offset, factor=factor, **columns)


def compress_rows(rows: Rows, allowed_error: float = FINAL_ERROR, residual_digits: float = 0) -> Compressed:
    return (rows.is_tall and compress_by_products(rows, allowed_error, residual_digits)) or compress_by_qr(rows)


@own_settings()  # it runs in a thread of its own
def compress_chunk(rows: Rows, allowed_error: float = FINAL_ERROR) -> Compressed:
    """For rows that won't be seen again, so even a nearly zero residual must keep its digits."""
    return replace(compress_rows(rows, allowed_error, _RESIDUAL_DIGITS), inverse=None)  # it wouldn't survive a merge


def compress_by_products(rows: Rows, allowed_error: float, residual_digits: float = 0) -> Compressed | None:
    """Of the rows as they are, or else once whitened by a rough factor. A sample tells which, if one is cheap."""

    def rough(some: Rows) -> Compressed | None:
        return compress_by_cholesky(some, second_moments(some), max(allowed_error, CORRECTABLE_ERROR))

    def is_enough(found: Compressed) -> Any:
        squares, spread = found.factor[:, rows.features :] ** 2, plain_norms(found.factor[:, : rows.features])
        keeps_residuals = (squares[-1] >= residual_digits * found.rounding * squares.sum(axis=0)).all()
        return keeps_residuals and (is_loose or found.rounding * amplification(spread, found.inverse) <= allowed_error)

    is_loose, is_large, found = allowed_error >= CORRECTABLE_ERROR, rows.values > _WHITENED_VALUES, None
    if is_large and len(rows) > _SAMPLED_ROWS * rows.width and not is_loose:
        found = (few := rows.thinned(_SAMPLE_ROWS * rows.width)).is_tall and rough(few)
    if not found or is_enough(found):
        found = rough(rows)
        if not found or is_enough(found):
            return found
    return _whitened(rows, found) if is_large else None


def _whitened(rows: Rows, rough: Compressed) -> Compressed | None:
    """Whitened rows are so well conditioned that their products lose no more than QR would (Yamamoto et al., 2015)."""
    n, back = rows.features, np.eye(rows.width)
    back[:n] = rough.factor[:n]
    moments = whitened_moments(rows, rough.mean, rough.inverse, rough.inverse @ rough.factor[:n, n:])
    if not (second := compress_by_cholesky(rows, moments, FINAL_ERROR)):
        return None
    factor = np.vstack([second.factor[:n] @ back, second.factor[n]])
    return replace(second, offset=second.offset @ back, factor=factor, rounding=0.0, inverse=None)


def compress_by_cholesky(
    rows: Rows, moments: Moments, allowed_error: float, precision: type = np.float64
) -> Compressed | None:
    """None if squaring the condition number could cost more than this relative error in theta. Overwrites `moments`."""
    origin, offset, products, squares = moments
    (constant,) = (np.concatenate([products.diagonal(), squares]) == 0).nonzero()
    constant_features = constant[constant < rows.features]
    if len(constant):
        if fold(rows, _departures, constant, origin[constant])[0]:  # their squares vanished by underflow
            return None
        products[constant_features, constant_features] = 1  # stand-ins, taken out again below
        squares = np.where(squares == 0, 1, squares)
    if rows.on_host or rows.features <= MOST_HOST_COLUMNS:
        with np.errstate(all="ignore"), one_blas_thread() if rows.features in _LIGHT_COLUMNS else nullcontext():
            found = by_cholesky(offset, products, squares, precision)
    else:
        with on_device(bands(rows.X, rows.device)[0].device):
            found = jax.device_get(_cholesky_on_device(offset, products, squares))
    if not found.error <= allowed_error:
        return None
    triangle, inverse = (np.require(matrix, requirements="W") for matrix in (found.triangle, found.inverse))
    if len(constant):
        triangle[:, constant] = inverse[constant_features] = 0
    return as_compressed(rows, origin, offset, triangle, float(found.rounding), inverse)


def compress_by_qr(rows: Rows) -> Compressed:
    check_factor_size(len(rows), rows.features)
    if not rows.used:
        rows.require_finite()
        return as_compressed(rows, np.zeros(rows.width), np.zeros(rows.width), np.zeros((1, rows.width)))

    first_origin, first_offset, _ = column_moments(rows)
    origin = first_origin + first_offset
    offset = (first_origin - origin) + first_offset
    # With eight rows for each column, merging two triangles is a small part of a block's work.
    triangle = fold(
        rows, _triangle, origin, offset, rows.weight, combine=_Merge(rows.features), least_rows=8 * rows.features
    )
    if not np.isfinite(triangle).all():
        raise ValueError("the values are too large for float64 arithmetic; rescale X and y")
    return as_compressed(rows, origin, offset, triangle)


def as_compressed(
    rows: Rows,
    origin: np.ndarray,
    offset: np.ndarray,
    triangle: np.ndarray,
    rounding: float = 0.0,
    inverse: np.ndarray | None = None,
) -> Compressed:
    return Compressed(
        origin=origin,
        offset=offset,
        factor=triangle,
        features=rows.features,
        rows=rows.used,
        weight=rows.weight,
        rounding=rounding,
        resolution=column_resolution(rows),
        schema=rows.schema,
        omissions=rows.omissions,
        inverse=inverse,
    )


@compiled
def _cholesky_on_device(offset: Array, products: Array, squares: Array) -> Cholesky:
    return by_cholesky(offset, products, squares, np.float64)


@dataclass(frozen=True)
class _Merge:
    """Two triangles into one. Unlike a closure it equals itself on the next call, so it compiles once."""

    features: int

    def __call__(self, first: Array, second: Array) -> Array:
        return by_qr(namespace(first).concatenate([first, second]), self.features)


def _triangle(X: Array, y: Array, weights: Array | None, origin: Array, offset: Array, total: float) -> Array:
    centred = shifted(namespace(X).concatenate([X, y], axis=1, dtype=np.float64), origin) - offset
    return by_qr(centred * ((1 if weights is None else weights.astype(np.float64)) / total) ** 0.5, X.shape[1])


def _departures(X: Array, y: Array, weights: Array | None, columns: Array, origin: Array) -> tuple[Array]:
    values = namespace(X).concatenate([X, y], axis=1, dtype=np.float64)[:, columns]
    return (((values != origin) & (True if weights is None else weights > 0)).sum(),)
