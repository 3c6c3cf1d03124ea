"""The products of [1 X y] from 8-bit integers, which matrix units multiply several times as fast as floats."""

from functools import cache
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.data.blocks import CACHE_VALUES, fold
from gradfit.data.rows import Rows
from gradfit.linalg import Array, namespace
from gradfit.linalg.matrices import aligned_zeros
from gradfit.support.programs import compiled

ROUNDING_VARIANCE = 1 / 12  # of a number that is rounded to a whole one
_LARGEST = 127
_SPREAD = 23  # units for a column's root mean square at most, so that a byte reaches 5.5 times as far
_SAMPLE_ROWS = 512
_FLOAT32_DIGITS = 30  # before or after the point, that leave room in its range
_MOST_WILD = 0.1  # of the rows
_CHUNK_ROWS = 4_096  # of each product. One shape compiles once, and its sums fit in 32 bits.
_PANEL_COLUMNS = 400  # about. Only the panels of one triangle are multiplied.


class ByteScale(NamedTuple):
    """A row becomes √(w / mean weight) · ([1 X y] − centre) / step."""

    centre: np.ndarray
    step: np.ndarray
    mean_weight: float


@cache
def has_byte_instructions() -> bool:
    """Whether this processor has AVX-512 VNNI. Without that, float32 on BLAS is as fast."""
    return "AVX512_ICL" in np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())


@np.errstate(all="ignore")
def byte_scale(rows: Rows, intercept: bool) -> tuple[ByteScale, np.ndarray] | None:
    """With a sample of rows in those units. None if a column seems constant, or many rows wouldn't fit."""
    few = rows.thinned(_SAMPLE_ROWS)
    values = np.hstack([np.ones((len(few), 1)), few.X, few.y], dtype=np.float64)
    weights = np.ones(len(few)) if few.weights is None else few.weights[:, 0].astype(float) * len(rows) / rows.weight
    centre = np.append(0, weights @ values[:, 1:] / weights.sum() * intercept)
    values = (values - centre) * weights[:, None] ** 0.5
    # A step of its own for each column makes the roundings independent, even of columns that are alike.
    jitter = np.append(1, np.random.default_rng(0).uniform(1, 1.1, rows.width))
    step = jitter * np.maximum(values.std(axis=0, mean=0 * centre) / _SPREAD, abs(values[::2]).max(axis=0) / _LARGEST)
    values /= step
    if not (_fits(values[1::2]).mean() > 1 - _MOST_WILD and (abs(np.log10(step)) < _FLOAT32_DIGITS).all()):
        return None
    return ByteScale(centre, step, rows.weight / len(rows)), values


def byte_products(rows: Rows, scale: ByteScale) -> np.ndarray:
    """The upper triangle of their mean, in float32."""
    kernel = _on_the_host if rows.on_host else _on_a_device
    return fold(rows, kernel, scale, least_rows=_CHUNK_ROWS, threaded_values=np.inf)[0] / np.float32(len(rows))


def _rounded(X: Array, y: Array, weights: Array | None, scale: ByteScale) -> Array:
    xp, n = namespace(X), X.shape[1]
    if xp is np:  # in place, to spare two copies
        values = np.empty((len(X), len(scale.step)), np.float32)
        values[:, 0] = 1
        np.subtract(X, scale.centre[1 : n + 1], out=values[:, 1 : n + 1], casting="same_kind")
        np.subtract(y, scale.centre[n + 1 :], out=values[:, n + 1 :], casting="same_kind")
    else:
        values = (xp.concatenate([xp.ones((len(X), 1)), X, y], axis=1) - scale.centre).astype(np.float32)
    values *= (1 / scale.step).astype(np.float32)
    if weights is not None:
        values *= xp.sqrt(weights / scale.mean_weight).astype(np.float32)
    return np.rint(values, out=values) if xp is np else xp.rint(values)


def _fits(values: Array) -> Any:
    return (values.max(axis=1) <= _LARGEST) & (values.min(axis=1) >= -_LARGEST)


def _on_a_device(X: Array, y: Array, weights: Array | None, scale: ByteScale) -> tuple[Array]:
    """Rows that don't fit are left out. Less curvature can only make an error seem larger."""
    values = _rounded(X, y, weights, scale)
    columns = jnp.where(_fits(values)[:, None], values, 0).astype(np.int8).T
    return (_product(columns, columns),)


def _on_the_host(X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, scale: ByteScale) -> tuple[np.ndarray]:
    """Rows that don't fit are multiplied in float32."""
    width, size = len(scale.step), max(2 * CACHE_VALUES // len(scale.step), 16)
    count = max(round(width / _PANEL_COLUMNS), 1)
    across = -(-width // (16 * count)) * 16
    spans = [slice(first, min(first + across, width)) for first in range(0, width, across)]
    panels, wild = aligned_zeros((len(spans), _CHUNK_ROWS, across), np.int8), [np.empty((0, width), np.float32)]
    for start in range(0, len(X), size):
        block = slice(start, min(start + size, len(X)))
        values = _rounded(X[block], y[block], None if weights is None else weights[block], scale)
        if not _fits(values.reshape(1, -1)):
            is_wild = ~_fits(values)
            wild.append(np.asarray(values[is_wild]))
            values[is_wild] = 0
        for panel, span in zip(panels, spans, strict=True):
            panel[block, : span.stop - span.start] = values[:, span]
    columns = [compiled(_transposed)(panel) for panel in panels]
    pairs = list(combinations_with_replacement(range(len(spans)), 2))
    products = [compiled(_product)(columns[left], columns[right]) for left, right in pairs]
    total, rest = np.zeros((width, width), np.float32), np.concatenate(wild)
    for (left, right), product in zip(pairs, products, strict=True):
        part = total[spans[left], spans[right]]
        part[...] = np.asarray(product)[: len(part), : part.shape[1]]
        if len(rest):
            part += rest[:, spans[left]].T @ rest[:, spans[right]]
    return (total,)


def _transposed(panel: Array) -> Array:
    """By itself. XLA is ten times slower if it sees this beside the product, or must sum over the first axis."""
    return panel.T


def _product(left: Array, right: Array) -> Array:
    return jax.lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=np.int32).astype(
        np.float32
    )
