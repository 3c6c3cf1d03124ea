"""The step to the optimum of a quadratic with kinks, from its factor and not from its square.

A *basis* of free, independent columns is kept at its best. The slope that is pulled most then moves, with the basis
making up for it, until it is at its own best or some slope meets a kink (Lawson and Hanson, 1974). Where the basis can
make up for it wholly, only l1 changes along the way, and the move is the simplex method's.
"""

from typing import NamedTuple

import numpy as np

from gradfit.core.arrays import EPS, Array, plain_norms
from gradfit.core.doubled import Doubled
from gradfit.core.penalty import Kinks
from gradfit.linalg import pivoted_qr, triangular_inverse

_ROUNDING = 4 * EPS  # of a pull, relative to the changes in the residuals that went into it
_MOVES = 30  # for each column, before the search is taken to be going round


class Step(NamedTuple):
    change: np.ndarray  # in the slopes
    kink: np.ndarray  # at which each slope ends; NaN for one that is free
    may_move: Array
    size: float  # of the change in the residuals; infinite if the search failed
    is_on_one_face: bool


class _Basis(NamedTuple):
    columns: np.ndarray
    rotation: np.ndarray
    inverse: np.ndarray

    @classmethod
    def of(cls, root: np.ndarray, columns: np.ndarray) -> "_Basis":
        rotation, triangle = np.linalg.qr(root[:, columns])
        return cls(columns, rotation, triangular_inverse(triangle))

    @classmethod
    def among(cls, root: np.ndarray, columns: np.ndarray, noise: np.ndarray) -> "_Basis":
        if len(columns) <= len(root):
            basis = cls.of(root, columns)
            if np.linalg.norm(noise[columns, None] * basis.inverse) < 0.5:
                return basis
        _, triangle, order = pivoted_qr(root[:, columns] / noise[columns])
        return cls.of(root, columns[order[: np.count_nonzero(np.cumprod(abs(triangle.diagonal()) > 2))]])


def step_to_optimum(
    root: np.ndarray,
    noise: np.ndarray,
    kinks: Kinks,
    start: np.ndarray,
    gradient: Doubled,
    residual: float,
    doubt: float,
) -> Step:
    """For one target, with columns of about unit length. `doubt` is the rounding in the gradient."""
    l1, lower, upper = kinks
    # Near the optimum the gradient all but cancels l1, so the cost's slope on each side of 0 is kept by itself.
    above, below = (np.array((gradient + side).high) for side in (l1, -l1))
    at, change, size = start.copy(), np.zeros_like(start), 0.0
    varies = noise < np.inf
    basis = _Basis.among(root, np.flatnonzero(kinks.is_free(at) & varies), noise)
    is_on_one_face = True

    def move(columns: np.ndarray, direction: np.ndarray, effect: np.ndarray, length: float) -> np.ndarray:
        """Up to the first kink. `effect` is the direction's on the residuals. Gives the columns that are then free."""
        nonlocal size
        own, is_kinked = at[columns], l1[columns] > 0
        least = np.where(is_kinked & (own > 0), np.maximum(lower[columns], 0), lower[columns])
        most = np.where(is_kinked & (own < 0), np.minimum(upper[columns], 0), upper[columns])
        edge = np.where(direction > 0, most, least)
        room = np.where(direction != 0, (edge - own) / direction, np.inf)
        length = min(length, room.min(initial=np.inf))
        at[columns] = np.where(room <= length, edge, np.clip(own + length * direction, least, most))
        change[columns] += length * direction
        shift = (length * effect) @ root
        above[:], below[:], size = above + shift, below + shift, size + length * float(np.linalg.norm(effect))
        return columns[kinks.is_free(at)[columns]]

    for _ in range(_MOVES * len(start)):
        whitened = np.where(at > 0, above, below)[basis.columns] @ basis.inverse
        free = move(basis.columns, -basis.inverse @ whitened, -basis.rotation @ whitened, 1.0)
        if len(free) == len(basis.columns):
            up = np.where(at < upper, -np.where(at >= 0, above, below), -np.inf)
            down = np.where(at > lower, np.where(at <= 0, below, above), -np.inf)
            pull = np.maximum(up, down)
            # Only those that are pulled, or nearly, are worth the products.
            others = np.setdiff1d(np.flatnonzero(varies & (pull > -doubt - EPS**0.5 * (residual + size))), free)
            shares = basis.rotation.T @ root[:, others]
            mixes, rests = basis.inverse @ shares, root[:, others] - basis.rotation @ shares
            rests -= basis.rotation @ (basis.rotation.T @ rests)
            flat_rests = noise[others] + plain_norms(noise[free, None] * mixes)
            is_flat = plain_norms(rests) <= flat_rests
            rounding = np.where(is_flat, flat_rests * (residual + size), _ROUNDING * size * (1 + plain_norms(mixes)))
            is_pulled = pull[others] > rounding + doubt * is_flat
            if not is_pulled.any():
                may_move = kinks.is_free(at) | (~varies & (l1 == 0) & (lower < upper))
                may_move[others] |= pull[others] >= -rounding - doubt
                return Step(change, np.where(kinks.is_free(at), np.nan, at), may_move, size, is_on_one_face)
            best = np.where(is_pulled, pull[others], 0).argmax()
            column, rest = others[best], rests[:, best]
            sign = 1 if up[column] > down[column] else -1
            direction = sign * np.append(-mixes[:, best], 1)
            free = move(np.append(free, column), direction, sign * rest, pull[column] / (rest @ rest))
            if is_flat[best] and len(free) > len(basis.columns):
                break
        basis, is_on_one_face = _Basis.among(root, free, noise), False
    return Step(np.zeros_like(start), np.full_like(start, np.nan), np.ones(len(start), bool), np.inf, False)
