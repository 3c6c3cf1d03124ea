"""The triangular factor that stands in for tall data. These functions serve both NumPy and JAX.

A factor F of the centred rows [X y] has F.T @ F equal to their covariance, apart from the products of one
target with another, which no cost needs. With the means as one more row, it has the rows' cost at every θ.
"""

from gradfit.core.cost import Array, Problem
from gradfit.core.preconditioning import reciprocal

GRAM_ROUNDING = 16  # the relative error in a covariance summed by matrix products, in units of eps
RANK_ROUNDING = 32  # what QR may leave of a dependent column, in units of eps·√n


def compressed_problem(mean: Array, factor: Array, features: int, l2: Array, intercept: bool) -> Problem:
    xp = factor.__array_namespace__()
    X = xp.concatenate([mean[None, :features], factor[:, :features]])
    y = xp.concatenate([mean[None, features:], factor[:, features:]])
    return Problem(X, y, xp.eye(len(X), 1, dtype=X.dtype) * intercept, None, 1.0, l2)


def factor_of_covariance(covariance: Array, features: int) -> tuple[Array, Array]:
    """The factor by Cholesky, which is fast but squares the condition number; and its X part's inverse."""
    xp, n = covariance.__array_namespace__(), features
    variance = covariance.diagonal()
    varies = variance[:n] > 0
    # A constant column has a zero row and column. A 1 stands in on the diagonal, and is taken out again.
    root = xp.linalg.cholesky(covariance[:n, :n] + xp.diag(~varies)).T
    inverse = triangular_inverse(root) * varies
    explained = inverse.T @ covariance[:n, n:]
    unexplained = (variance[n:] - (explained**2).sum(axis=0)).clip(min=0) ** 0.5
    return _assemble(root * varies, explained, unexplained), inverse


def factor_of_rows(rows: Array, features: int) -> Array:
    """The factor by Householder QR, which loses nothing to conditioning."""
    triangle, n = rows.__array_namespace__().linalg.qr(rows, mode="r"), features
    return _assemble(triangle[:n, :n], triangle[:n, n:], column_norms(triangle[n:, n:]))


def hessian_rows(mean: Array, factor: Array, features: int, l2: Array | None, intercept: bool) -> Array:
    """Rows whose plain least-squares problem, with no intercept, has the wanted slopes as its answer."""
    xp, rows = factor.__array_namespace__(), [factor]
    if not intercept:
        rows.append(mean[None])
    if l2 is not None:
        rows.append(l2**0.5 * xp.eye(features, factor.shape[1], dtype=factor.dtype))
    return xp.concatenate(rows)


def triangular_inverse(upper: Array) -> Array:
    """By halves, so that the work is matrix products: a quarter of the operations of a general inverse."""
    xp, half = upper.__array_namespace__(), len(upper) // 2
    if len(upper) <= 64 or xp.__name__ != "numpy":
        return xp.linalg.inv(upper)
    inverse = xp.zeros_like(upper)
    first = inverse[:half, :half] = triangular_inverse(upper[:half, :half])
    second = inverse[half:, half:] = triangular_inverse(upper[half:, half:])
    inverse[:half, half:] = -(first @ upper[:half, half:]) @ second
    return inverse


def column_norms(matrix: Array) -> Array:
    """Euclidean norms that neither overflow nor underflow."""
    largest = abs(matrix).max(axis=0, initial=0)
    return largest * ((matrix * reciprocal(largest)) ** 2).sum(axis=0) ** 0.5


def _assemble(root: Array, explained: Array, unexplained: Array) -> Array:
    xp = root.__array_namespace__()
    last_row = xp.concatenate([xp.zeros(root.shape[1], root.dtype), unexplained])
    return xp.concatenate([xp.concatenate([root, explained], axis=1), last_row[None]])
