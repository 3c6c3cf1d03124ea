"""Which columns are constant or collinear, and the slopes of least norm when some are.

A column is dependent when what sets it apart from the others is within its noise: the rounding of its own values,
and that of the factor. Shapes don't depend on the rank, so the same code runs under `jit`.
"""

from typing import NamedTuple

import numpy as np

from gradfit.linalg import (
    EPS,
    Array,
    Scalar,
    absolute,
    column_norms,
    epsilon,
    namespace,
    pivoted_qr,
    reciprocal,
    triangular_inverse,
    with_fallback,
)

_QR_ROUNDING = 32  # what QR may leave of a dependent column, in units of eps·√n
_ROW_ROUNDING = 3  # of a few products and sums within one row, in units of eps
_MOST_NOISE = 0.01  # of a column's spread: one that is merely offset keeps two digits, and is never dropped
_SAFE_DISTANCE = 2  # columns this many times their noise from being collinear need no closer look
_SHARE_NOISE = 4  # a basic column's share in a dependent one is rounding if it is within this many times its noise
_SMALL_SHARE = 0.1  # and if it also makes up less than this much of that column
_EXACT_MIX = 0.1  # of a column's noise: what is left by a mix that is exact, and not merely close
_FEW_SHARES = 32  # a mix of more columns than this isn't worth a fit of its own
_INTERCEPT_DRIFT = 1e-6  # of the columns' size: an intercept that moves less along a flat direction is determined


class Subspace(NamedTuple):
    """The directions in which the cost curves. Each flat one leaves a zero row in `root`."""

    root: Array  # (r, n)
    whitener: Array  # (n, r): the pseudo-inverse of `root`
    explained: Array  # (r, k)
    unexplained: Array  # (k,)
    undetermined: Array  # (n + 1,): the parameters that change along a flat direction


def resolution(X: Array, precision: Scalar) -> Array:
    """The relative rounding that each column came with. Small whole numbers, such as years, have none."""
    is_whole = ((X.round() == X) & (absolute(X) * precision < 1)).all(axis=0)
    return namespace(X).where(is_whole, EPS, precision)


def data_noise(spread: Array, mean: Array, resolution: Scalar) -> Array:
    """What the rounding of its values may have put in each column. Infinite if that could be all of its spread."""
    xp, offset = namespace(spread), absolute(mean)
    noise = xp.minimum(2 * resolution * (spread + offset), _MOST_NOISE * spread)
    # Where a dtype holds only whole numbers, as float32 does past 2²³, their differences are taken as meant.
    least_spread = xp.where(resolution * offset < 1, resolution, xp.minimum(resolution, EPS)) * offset
    return xp.where(spread > least_spread, noise, np.inf).astype(spread.dtype)


def true_spread(spread: Array, mean: Array, resolution: Scalar) -> Array:
    return namespace(spread).where(data_noise(spread, mean, resolution) < np.inf, spread, 0)


def column_noise(spread: Array, mean: Array, resolution: Scalar) -> Array:
    """That of the data and that of the factor."""
    return data_noise(spread, mean, resolution) + _QR_ROUNDING * len(spread) ** 0.5 * epsilon(spread) * spread


def hides_a_column(rows: Array, root: Array, whitener: Array, noise: Array) -> Array:
    """Whether a direction that a factor calls flat is not so in the centred rows, whose squares sum to the variances.

    A float32 factor's rounding can be far above the data's, and builds up over the rows. That of one row doesn't.
    """
    projection, basis = whitener @ root, rows @ whitener
    rest = rows - rows @ projection
    rest -= basis @ (basis.T @ rest)  # the projection is only as good as the factor, so correct it once
    rounding = _ROW_ROUNDING * epsilon(rows) * column_norms(absolute(rows) @ absolute(projection))
    return namespace(rows).any(column_norms(rest) > noise + rounding)


def curved_subspace(triangle: Array, inverse: Array | None, noise: Array, mean: Array) -> Subspace:
    if len(triangle) <= len(noise):
        return _without_flat_directions(triangle, noise, mean)
    whole = _whole_space(triangle, inverse, noise, mean)
    is_full_rank = ~whole.undetermined[0]
    return with_fallback(is_full_rank, whole, lambda given: _without_flat_directions(given, noise, mean), triangle)


def _whole_space(triangle: Array, inverse: Array | None, noise: Array, mean: Array) -> Subspace:
    """The quick answer. Unless the columns are clearly of full rank, it calls every parameter undetermined."""
    xp, n = namespace(triangle), len(noise)
    root = triangle[:n, :n]
    inverse = triangular_inverse(root) if inverse is None else inverse
    magnified = noise[:, None] * inverse
    is_full_rank = (magnified * magnified).sum() < _SAFE_DISTANCE**-2
    return Subspace(root, inverse, triangle[:n, n:], triangle[n, n:], undetermined=xp.full(n + 1, ~is_full_rank))


def unexamined_space(triangle: Array, inverse: Array | None, noise: Array, mean: Array) -> Subspace:
    """For a penalty with kinks, whose methods judge the rank of each face themselves. The whitener only scales."""
    xp, n, r = namespace(triangle), len(noise), len(triangle) - 1
    whitener = xp.eye(n, r) * reciprocal(column_norms(triangle[:, :n]))[:, None]
    return Subspace(triangle[:r, :n], whitener, triangle[:r, n:], triangle[r, n:], undetermined=xp.zeros(n + 1, bool))


def _without_flat_directions(triangle: Array, noise: Array, mean: Array) -> Subspace:
    """Split the columns into basic ones and mixes of those, by QR with column pivoting (Businger and Golub, 1965)."""
    xp, n, r = namespace(triangle), len(noise), len(triangle) - 1
    root, explained = triangle[:r, :n], triangle[:r, n:]
    # In units of its own noise, a column's size and offset don't count against it.
    rotation, pivoted, order = pivoted_qr(root / noise)
    is_basic = xp.cumsum(absolute(pivoted.diagonal()) <= 1) == 0
    is_dependent = xp.concatenate([~is_basic, xp.ones(n - r, bool)])
    basic = xp.where(is_basic, pivoted[:, :r], 0)
    inverse = xp.where(is_basic, _inverse_apart_from_zeros(basic), 0)
    mix = _without_rounding(xp.where(is_dependent, inverse @ pivoted, 0), basic, inverse, column_norms(pivoted))

    # Back in the user's units, though still in the pivoted order: X = X[:, :r] @ relation.
    noise, mean, size = noise[order], mean[order], (absolute(mean) + column_norms(root))[order]
    finite_noise = xp.where(noise < np.inf, noise, 0)
    mix = mix * finite_noise / noise[:r, None]
    relation = mix + xp.where(is_basic[:, None], xp.eye(r, n, dtype=mix.dtype), 0)

    drift = absolute(mean - mean[:r] @ relation)
    moves_intercept = (drift > _INTERCEPT_DRIFT * (size + size[:r] @ absolute(mix))).any(keepdims=True)
    moves_slope = is_dependent | xp.concatenate([mix.any(axis=1), xp.zeros(n - r, bool)])
    original = xp.argsort(order)
    rotated = rotation.T @ explained
    return Subspace(
        root=(basic * finite_noise[:r] @ relation)[:, original],
        whitener=(_pseudo_inverse(relation) @ (inverse / noise[:r, None]))[original],
        explained=xp.where(is_basic[:, None], rotated, 0),
        unexplained=xp.hypot(triangle[r, n:], column_norms(xp.where(is_basic[:, None], 0, rotated))),
        undetermined=xp.concatenate([moves_intercept, moves_slope[original]]),
    )


def _without_rounding(mix: Array, basic: Array, inverse: Array, norms: Array) -> Array:
    """Shares within rounding must be exactly zero: in the user's units they could be huge, and carry the least norm."""
    xp, rank = namespace(mix), (basic.diagonal() != 0).sum()
    is_rounding = absolute(mix) <= _SHARE_NOISE * column_norms(inverse.T)[:, None]
    is_small = absolute(mix) * norms[: len(mix), None] <= _SMALL_SHARE * norms
    negligible = xp.where(is_rounding & is_small, mix, 0)
    are_small_together = column_norms(basic @ negligible) <= _SHARE_NOISE * rank
    cleaned = mix - xp.where(are_small_together, negligible, 0)
    if xp is np:  # among nearly collinear columns, the true shares must make up for those that go
        is_kept = np.asarray(mix != negligible)
        for column in np.flatnonzero(~are_small_together & (is_kept.sum(axis=0) <= _FEW_SHARES)):
            kept, lost = basic[:, is_kept[:, column]], basic @ negligible[:, column]
            more = np.linalg.lstsq(kept, lost)[0]
            if np.linalg.norm(kept @ more - lost) <= _EXACT_MIX:
                cleaned[:, column] -= negligible[:, column]
                cleaned[is_kept[:, column], column] += more
    return cleaned


def _pseudo_inverse(relation: Array) -> Array:
    """Unrelated groups of columns must not mix, however unlike their sizes.

    Under a block of zeros, Householder QR is modified Gram–Schmidt (Björck and Paige, 1992), which keeps zeros exact.
    """
    xp, r = namespace(relation), len(relation)
    rotation, triangle, order = pivoted_qr(xp.concatenate([xp.zeros((r, r), relation.dtype), relation.T]))
    return (rotation[r:] @ _inverse_apart_from_zeros(triangle).T)[:, xp.argsort(order)]


def _inverse_apart_from_zeros(upper: Array) -> Array:
    """With 1 in place of each zero on the diagonal."""
    xp = namespace(upper)
    return triangular_inverse(upper + xp.diag(upper.diagonal() == 0).astype(upper.dtype))
