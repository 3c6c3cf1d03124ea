"""The triangular factor that stands in for tall data.

A triangle F of the centred rows [X y] has FᵀF equal to their covariance, apart from the products of one target
with another, which no cost needs. With the means as one more row, it has the rows' cost at every θ.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gradfit.linalg import Array, SameArray, Scalar, cholesky, column_norms, namespace, triangular_inverse
from gradfit.linalg.rank import true_spread

FINAL_ERROR = 1e-12  # the relative error in theta that a factor may cause when nothing corrects it
CORRECTABLE_ERROR = 1e-3  # a factor this good gains three digits with each pass over the rows
_SUM_ROUNDING = 16  # the relative error in a covariance summed by matrix products, in units of eps
_EXACT_COLUMNS = 64  # up to here the amplification is worked out; past it, n³ operations would show
_PROBES = 8  # random vectors that estimate it instead, to about a quarter


class Factor(NamedTuple):
    features: int
    mean: Array  # (n + k,)
    triangle: Array  # (at most n + 1, n + k); the last row holds what X leaves unexplained of each target
    rows: Scalar
    rounding: Scalar  # the relative error in the covariance; 0 from QR
    resolution: Scalar  # the relative rounding that X came with, in all or by column
    inverse: Array | None = None  # of the triangle's X part, if it is known already

    @property
    def spread(self) -> Array:
        """The standard deviation of each column of X; 0 where that is only rounding."""
        return true_spread(column_norms(self.triangle[:, : self.features]), self.mean[: self.features], self.resolution)


class Cholesky(NamedTuple):
    triangle: Array
    inverse: Array  # of the triangle's X part
    rounding: Array  # the relative error in the covariance; infinite if a square left the dtype's range
    error: Array  # the relative error that this may cause in theta; NaN if the factorization failed


def uncorrected_error(dtype: DTypeLike) -> float:
    """The most that a factor may cause when no steps on the rows follow. In float32, that dtype's own rounding."""
    return FINAL_ERROR if dtype == np.float64 else float(np.finfo(np.float32).eps)


def by_cholesky(offset: Array, products: Array, squares: Array, precision: DTypeLike) -> Cholesky:
    """Fast, but it squares the condition number: accept it only if its `error` is small enough.

    `offset`, `products` and `squares` are the means of [X y], of Xᵀ[X y] and of y², summed in the dtype `precision`.
    NumPy's `products` is overwritten.
    """
    xp, n, limits = namespace(products), len(products), np.finfo(precision)
    products -= offset[:n, None] * offset
    variance = xp.concatenate([products.diagonal(), squares - offset[n:] * offset[n:]])
    root = cholesky(products[:, :n])
    inverse = triangular_inverse(root)
    explained = inverse.T.dot(products[:, n:])
    unexplained = xp.sqrt(xp.maximum(variance[n:] - xp.vecdot(explained.T, explained.T), 0))

    is_in_range = (variance > float(limits.tiny / limits.eps)) & (variance < np.inf)
    cancellation = xp.where(is_in_range, offset * offset / variance, np.inf).max()
    rounding = _SUM_ROUNDING * float(limits.eps) * (1 + cancellation)
    error = rounding * amplification(xp.sqrt(variance[:n]), inverse)
    return Cholesky(_assembled(root, explained, unexplained), inverse, rounding, error)


def by_qr(rows: SameArray, features: int) -> SameArray:
    """The triangle of centred rows by Householder QR, which loses nothing to conditioning."""
    full, n = namespace(rows).linalg.qr(rows, mode="r"), features
    return _assembled(full[:n, :n], full[:n, n:], column_norms(full[n:, n:]))


def amplification(spread: Array, inverse: Array) -> Array:
    """How much theta magnifies a relative error in the covariance: the Frobenius norm of its scaled inverse."""
    xp = namespace(inverse)
    if len(inverse) <= _EXACT_COLUMNS:
        scaled = spread[:, None] * inverse
        product = scaled.dot(scaled.T)
    else:
        probes = np.random.default_rng(0).standard_normal((_PROBES, len(inverse))) / _PROBES**0.5
        product = (probes.astype(inverse.dtype) * spread) @ inverse @ inverse.T * spread
    return xp.maximum(xp.sqrt(xp.vdot(product, product)), 1)


def _assembled(root: SameArray, explained: Array, unexplained: Array) -> SameArray:
    xp = namespace(root)
    return xp.block([[root, explained], [xp.zeros((1, root.shape[1]), root.dtype), unexplained[None]]])
