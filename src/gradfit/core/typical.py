"""Medians of a few rows, which give a size or a centre that outliers don't move."""

from typing import Any

import numpy as np

from gradfit.core.arrays import Array, absolute, namespace

_SAMPLE_ROWS = 512  # enough for a median that only sets a scale, even if most rows have no weight


def typical_value(values: Array, weights: Array | None) -> Array:
    """Each column's median. It is 0 if no row of the sample has weight."""
    median = _median(*_sample(values, weights))
    return namespace(median).where(median < np.inf, median, 0)


def typical_deviation(values: Array, weights: Array | None) -> Array:
    """The median distance from each column's median, zeros apart."""
    sample, counts = _sample(values, weights)
    return _median_size(sample - _median(sample, counts), counts)


def typical_size(values: Array, weights: Array | None) -> Array:
    """The median size of each column's entries, zeros apart. Infinite if all are zero."""
    return _median_size(*_sample(values, weights))


def _sample(values: Array, weights: Array | None) -> tuple[Array, Array]:
    """Some rows, and which of their entries count. A fixed stride could fall in step with folds or outliers."""
    rows: Any = slice(None)
    if len(values) > _SAMPLE_ROWS:
        rows = np.sort(np.random.default_rng(0).integers(len(values), size=_SAMPLE_ROWS))
    counts = namespace(values).ones(values[rows].shape, bool)
    return values[rows], counts if weights is None else counts & (weights[rows] > 0)


def _median_size(values: Array, counts: Array) -> Array:
    return _median(absolute(values), counts & (values != 0))


def _median(values: Array, counts: Array) -> Array:
    xp = namespace(values)
    ordered = xp.sort(xp.where(counts, values, np.inf), axis=0)
    return xp.take_along_axis(ordered, counts.sum(axis=0, keepdims=True) // 2, axis=0)[0]
