"""Newton's method where the penalty has kinks, for one target.

A face is the set of points with the same parameters held at kinks and the same signs elsewhere. On a face the cost is
smooth, so a Newton step there tells the distance to the optimum, once no held parameter is pulled off its kink.
The Hessian squares the condition number, so `face_of` judges what that may hide, and solve/active_set.py finishes.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from gradfit.core.arrays import Array, epsilon, reciprocal
from gradfit.core.penalty import Kinks

_DAMPING = 8  # in units of eps·‖H‖: enough for Cholesky to get through a singular H
_DEPENDENT = 30  # a squared pivot within this many times the damping belongs to a collinear column
_NOISE = 16  # the rounding in a gradient, in units of eps times the sizes of its terms
_LEAST_RELEASED = 16  # held parameters that one step may free; or as many as are free already
_SHARES = (1.0, 0.5, 0.25, 0.125)  # of the Newton step, that are tried with any crossing cut off at its kink
_SIZES = (64, 256, 1024, 4096)  # a face is factored at the least that holds it. Each size adds to the compilation.


class Quadratic(NamedTuple):
    """The smooth part of the cost near a point. Every vector here has the intercept first."""

    phi: Array
    gradient: Array
    hessian: Array
    greatest: Array  # bounds the curvature everywhere
    residual_size: Array


class Proposal(NamedTuple):
    phi: Array  # where to go next
    fallback: Array  # the proximal step alone, which can't raise the cost
    distance: Array  # from the face's optimum
    is_whole: Array  # whether `phi` is that optimum


def propose(model: Quadratic, kinks: Kinks, may_release: Array) -> Proposal:
    """A proximal step frees what is pulled off its kink, and a Newton step on the new face follows.

    After a step that a kink cut short, nothing is freed. So the faces' optima have ever lower costs, and none comes
    twice (Lawson and Hanson, 1974).
    """
    phi, gradient, hessian, greatest, _ = model
    noise, is_free, pull = _noise(model), kinks.is_free(phi), kinks.pull(phi, gradient)
    is_pulled = ~is_free & (pull > noise)
    released = _strongest(jnp.where(is_pulled, pull, 0), jnp.maximum(is_free.sum(), _LEAST_RELEASED))
    moves = may_release & released.any() & (is_free | released)
    fallback = kinks.proximal(phi - gradient / greatest, 1 / greatest)
    start = jnp.where(moves, fallback, phi)

    on_face = kinks.is_free(start)
    slope = jnp.where(on_face, gradient + hessian @ (start - phi) + kinks.l1 * jnp.sign(start), 0)
    step = -solve(hessian, on_face, slope, noise)
    is_kinked = kinks.l1 > 0
    lower = jnp.where(is_kinked & (start > 0), jnp.maximum(kinks.lower, 0), kinks.lower)
    upper = jnp.where(is_kinked & (start < 0), jnp.minimum(kinks.upper, 0), kinks.upper)
    edge = jnp.where(step > 0, upper, lower)
    room = jnp.where(step != 0, (edge - start) / step, jnp.inf)
    is_whole = room.min() >= 1

    def whole_step() -> Array:
        """A parameter that ends within rounding of a kink goes onto it, since nothing could pull it off again."""
        end = jnp.clip(start + step, lower, upper)
        nearest = jnp.where(end - lower < upper - end, lower, upper)
        return jnp.where(on_face & (abs(end - nearest) * hessian.diagonal() < noise), nearest, end)

    def best_cut() -> Array:
        shares = jnp.append(jnp.array(_SHARES, phi.dtype), jnp.minimum(room.min(), 1))[:, None]
        points = jnp.where(room <= shares, edge, start + shares * step)
        changes = (points - start) @ slope + ((points - start) @ hessian * (points - start)).sum(axis=1) / 2
        return points[jnp.where(changes.min() < 0, changes.argmin(), len(_SHARES))]

    proposed = jax.lax.cond(is_whole, whole_step, best_cut)
    distance = jnp.where((is_pulled & ~moves).any(), jnp.inf, phi - start - step)
    return Proposal(proposed, fallback, distance, is_whole)


def solve(hessian: Array, on_face: Array, slope: Array, noise: Array) -> Array:
    """H⁻¹ times the slope, on the face. Along a flat direction it is huge, unless the slope there is only rounding."""
    on_face, count = on_face & (hessian.diagonal() != 0), len(on_face)
    sizes = [size for size in _SIZES if 1.5 * size < count and count > 3 * _SIZES[0]] + [count]

    def at_size(size: int) -> Array:
        """With the face moved to the front."""
        front: Any = slice(None) if size == count else jnp.nonzero(on_face, size=size, fill_value=0)[0]
        is_used = on_face if size == count else jnp.arange(size) < on_face.sum()
        scale = jnp.where(is_used, reciprocal(jnp.sqrt(abs(hessian.diagonal()[front]))), 0)
        scaled = hessian[front][:, front] * scale * scale[:, None]
        damping = _DAMPING * epsilon(hessian) * jnp.maximum(abs(scaled).sum(axis=1).max(), 1)
        root = jax.lax.linalg.cholesky(scaled + jnp.diag(jnp.where(is_used, damping, 1)), symmetrize_input=False)
        whitened, pivots = solve_triangular(root, slope[front] * scale, lower=True), root.diagonal()
        is_rounding = (pivots**2 < _DEPENDENT * damping) & (abs(whitened * pivots) <= (noise[front] * scale).sum())
        step = scale * solve_triangular(root, jnp.where(is_rounding, 0, whitened), lower=True, trans="T")
        return step if size == count else jnp.zeros_like(slope).at[front].add(step)

    return jax.lax.switch((jnp.array(sizes) < on_face.sum()).sum(), [partial(at_size, size) for size in sizes])


def _noise(model: Quadratic) -> Array:
    lengths = jnp.sqrt(jnp.abs(model.hessian.diagonal()))
    terms = lengths * (jnp.linalg.norm(lengths * model.phi) + model.residual_size) + abs(model.gradient)
    return _NOISE * epsilon(model.phi) * terms


def _strongest(pulls: Array, most: Array) -> Array:
    """Freeing all at once could make a face with more columns than there are rows."""
    least = jax.lax.cond(
        (pulls > 0).sum() > most, lambda: -jnp.sort(-pulls)[most - 1], lambda: jnp.zeros_like(pulls[0])
    )
    return (pulls > 0) & (pulls >= least)
