"""What the factor says about the bowl: its whitener, its flat directions, and the digits that rounding costs."""

from typing import NamedTuple

import numpy as np

from gradfit.core.factor import column_norms, factor_of_rows, hessian_rows, triangular_inverse
from gradfit.core.preconditioning import Geometry, reciprocal, target_scale
from gradfit.core.rounding import EPS, amplification, column_noise, is_full_rank
from gradfit.data.compressed import Compressed
from gradfit.limits import MAX_COLUMNS


class Whitening(NamedTuple):
    geometry: Geometry
    slopes: np.ndarray  # (r, k): the optimum's, in whitened coordinates
    residual: np.ndarray  # (k,): the root mean square at the optimum, penalty included
    undetermined: np.ndarray  # (n + 1,): which parameters the data doesn't pin down
    amplification: float  # about the squared condition number
    rounding: float
    rows: int
    has_intercept: bool

    @property
    def condition(self) -> float:
        """Of the centred and scaled columns, flat directions apart."""
        singular = np.linalg.svd(self.geometry.root * reciprocal(self.geometry.spread), compute_uv=False)
        return float(singular[0] / singular[-1]) if len(singular) else 1.0

    def error(self, theta: np.ndarray, rounding: float) -> float:
        """The relative error that float64 leaves in theta, given this relative error in the covariance."""
        theta = theta.astype(np.float64, copy=False)
        return float(self.geometry.rounding_error(theta, self.residual, self.rows, self.amplification, rounding))


def whiten(compressed: Compressed, l2: float, intercept: bool) -> Whitening:
    n, mean, factor, inverse = compressed.features, compressed.mean, compressed.factor, compressed.inverse
    if l2 and n > MAX_COLUMNS:
        raise ValueError(f"a penalised factor of {n:,} columns is past the limit of {MAX_COLUMNS:,}")
    if l2 or not intercept:
        factor, inverse = factor_of_rows(hessian_rows(mean, factor, n, l2 or None, intercept), n), None
    root, explained, residual = factor[:-1, :n], factor[:-1, n:], factor[-1, n:]
    spread, centre = column_norms(factor), mean * intercept
    y_scale, spread = target_scale(spread[n:], mean[n:]), spread[:n]
    noise = column_noise(spread, 0.0, 0.0) if l2 else column_noise(spread, centre[:n], compressed.resolution)
    spread = spread * (noise < np.inf)

    undetermined = np.zeros(n + 1, bool)
    with np.errstate(all="ignore"):
        if inverse is None and len(root) == n and (abs(root.diagonal()) > noise).all():
            inverse = triangular_inverse(root)
        is_unique = inverse is not None and is_full_rank(noise, inverse)
    if inverse is None or not is_unique:
        root, inverse, rotation, undetermined = _without_flat_directions(root, noise, centre[:n])
        kept = rotation.T @ explained
        explained, residual = kept, np.hypot(residual, column_norms(explained - rotation @ kept))
    geometry = Geometry(centre[:n], spread, root, inverse, y_scale)
    magnified, rounding = float(amplification(spread, inverse)), compressed.rounding
    if not intercept:
        rounding *= max(float(geometry.centred_share(column_norms(compressed.factor[:, :n]))), EPS)
    return Whitening(geometry, explained, residual, undetermined, magnified, rounding, compressed.rows, intercept)


def _without_flat_directions(root: np.ndarray, noise: np.ndarray, mean: np.ndarray) -> tuple[np.ndarray, ...]:
    """A root and a whitener that span only the slopes of least norm; the rotation; what is undetermined."""
    from scipy.linalg import qr

    scaled = root / noise  # in units of its own noise, a column's size and offset don't count against it
    rotation, triangle, order = qr(scaled, mode="economic", pivoting=True)
    rank = int((abs(triangle.diagonal()) > 1).sum())
    basic, dependent = order[:rank], order[rank:]
    inverse = triangular_inverse(triangle[:rank, :rank])
    # Each dependent column as a mix of basic ones. Shares within rounding must be exactly zero: in the user's
    # units they could be huge, and the least norm would lean on them.
    mix = inverse @ triangle[:rank, rank:]
    norms = column_norms(scaled)
    is_rounding = abs(mix) <= 4 * column_norms(inverse.T)[:, None]
    dust = mix * (is_rounding & (abs(mix) * norms[basic, None] <= norms[dependent] / 10))
    mix -= dust * (column_norms(triangle[:rank, :rank] @ dust) <= 4 * rank)  # unless together they are more than that
    mix = mix * np.nan_to_num(noise[dependent], posinf=0) / noise[basic, None]

    relation = np.zeros((rank, len(noise)))  # X = X[:, basic] @ relation
    relation[np.arange(rank), basic], relation[:, dependent] = 1, mix
    undetermined = np.zeros(len(noise) + 1, bool)
    undetermined[1 + dependent], undetermined[1 + basic] = True, mix.any(axis=1)
    size = abs(mean) + column_norms(root)
    drift = abs(mean[dependent] - mean[basic] @ mix)  # of the intercept, along each flat direction
    undetermined[0] = (drift > 1e-6 * (size[dependent] + size[basic] @ abs(mix))).any()
    root = triangle[:rank, :rank] * noise[basic] @ relation
    return (root, _least_norm_inverse(relation) @ (inverse / noise[basic, None]), rotation[:, :rank], undetermined)


def _least_norm_inverse(relation: np.ndarray) -> np.ndarray:
    """The pseudo-inverse, one group of related columns at a time, so that groups of unlike size don't mix."""
    from scipy.linalg import qr
    from scipy.sparse.csgraph import connected_components

    inverse, pattern = relation.T.copy(), (relation != 0).astype(np.float32)
    related = np.flatnonzero(pattern.sum(axis=1) > 1)
    count, groups = connected_components(pattern[related] @ pattern[related].T)
    for group in range(count):
        rows = related[groups == group]
        columns = np.flatnonzero(pattern[rows].any(axis=0))
        columns = columns[np.argsort(-abs(relation[np.ix_(rows, columns)]).max(axis=0))]  # keeps QR stable
        rotation, triangle, order = qr(relation[np.ix_(rows, columns)].T, mode="economic", pivoting=True)
        inverse[np.ix_(columns, rows[order])] = rotation @ triangular_inverse(triangle).T
    return inverse
