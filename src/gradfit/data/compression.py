"""Rows to their triangular factor: from their products where conditioning allows, by QR where it doesn't."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import jax
import numpy as np

from gradfit.core.arrays import Array, namespace
from gradfit.core.factor import FINAL_ERROR, Cholesky, by_cholesky, by_qr
from gradfit.core.jax_settings import own_settings
from gradfit.data.blocks import fold, one_blas_thread, shifted
from gradfit.data.compressed import Compressed
from gradfit.data.devices import MOST_HOST_COLUMNS, bands, on_device
from gradfit.data.moments import Moments, column_moments, column_resolution, second_moments
from gradfit.data.rows import Rows
from gradfit.limits import check_factor_size
from gradfit.programs import compiled

_RESIDUAL_DIGITS = 1e10  # a mean squared residual this many times the factor's rounding has ten digits
_LIGHT_COLUMNS = range(65, 1025)  # here NumPy's and SciPy's BLAS threads hinder each other more than they help


def compress_rows(rows: Rows, allowed_error: float = FINAL_ERROR) -> Compressed:
    quick = compress_by_cholesky(rows, second_moments(rows), allowed_error) if rows.is_tall else None
    return quick or compress_by_qr(rows)


@own_settings()  # it runs in a thread of its own
def compress_chunk(rows: Rows, allowed_error: float = FINAL_ERROR) -> Compressed:
    """For rows that won't be seen again, so even a nearly zero residual must keep its digits."""
    compressed = compress_rows(rows, allowed_error)
    squares = compressed.factor[:, rows.features :] ** 2
    if compressed.rounding and (squares[-1] < _RESIDUAL_DIGITS * compressed.rounding * squares.sum(axis=0)).any():
        return compress_by_qr(rows)
    return replace(compressed, inverse=None)  # it wouldn't survive a merge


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
