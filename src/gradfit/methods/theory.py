"""The exact mean path of SGD on fresh normal rows.

Along an eigenvector of the Hessian, the error δ in θ has the gradient λδ plus a batch's noise. For normal rows that
noise's variance follows from the mean squares of the δs alone (Isserlis, 1918). So the second moments of δ, of the
velocity v and of the averaged error a obey a closed recursion, with one entry for each eigenvalue.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.core.methods import Tuning
from gradfit.linalg import Array
from gradfit.support.programs import compiled

_HALVINGS = 80
_NORMAL, _CONSTANT = 1.0, -1.0  # a column's fourth moment over its squared variance, less 2


class SgdNoise(NamedTuple):
    curvatures: np.ndarray  # the Hessian's eigenvalues, with the intercept's 1 first
    variance: float  # of y about the true hypothesis
    batch_size: float
    intercept: float  # 1 if it is fitted, and 0 if it is held


@partial(compiled, static=1)
def mean_risks(steps: int, noise: SgdNoise, dd: Array, tuning: Tuning, first_averaged: Any) -> Array:
    """From the squared errors at the start. Two letters name a product's mean: `dv` is that of δ·v."""
    lam, is_first = noise.curvatures, jnp.arange(len(dd)) == 0
    kurtoses, moves = jnp.where(is_first, _CONSTANT, _NORMAL), jnp.where(is_first, noise.intercept, 1)

    def update(moments: tuple[Any, ...], count: Array) -> tuple[tuple[Any, ...], Array]:
        dd, dv, vv, ad, av, last_risk, risk = moments
        rate, beta = tuning.at(count, dd)[:2]
        alpha, beta = rate * moves, 0 if beta is None else beta
        from_the_batch = lam * (2 * last_risk + noise.variance + kurtoses * lam * dd) / noise.batch_size
        # v ← βv + λδ + noise, and then δ ← δ − αv.
        vv = beta**2 * vv + 2 * beta * lam * dv + lam**2 * dd + from_the_batch
        dv, av = beta * dv + lam * dd, beta * av + lam * ad
        dd, dv, ad = dd - 2 * alpha * dv + alpha**2 * vv, dv - alpha * vv, ad - alpha * av
        last_risk = lam @ dd / 2
        if first_averaged is None:
            ad, av, risk = 0.0, 0.0, last_risk
        else:  # a ← a + share·(δ − a)
            share = 1 / jnp.maximum(count + 2.0 - first_averaged, 1)
            risk = (1 - share) ** 2 * risk + share * (1 - share) * (lam @ ad) + share**2 * last_risk
            ad, av = (1 - share) * ad + share * dd, (1 - share) * av + share * dv
        if tuning.momentum is None:
            dv = vv = av = 0.0
        return (dd, dv, vv, ad, av, last_risk, risk), risk

    # What the options make needless stays a single 0, so that it costs nothing.
    start = (dd, 0.0, 0.0, 0.0, 0.0, lam @ dd / 2, lam @ dd / 2)
    blank = jax.eval_shape(update, start, jnp.int32(0))[0]
    start = jax.tree.map(lambda value, like: jnp.full(like.shape, value), start, blank)
    risks = jax.lax.scan(update, start, jnp.arange(steps, dtype=jnp.int32))[1]
    return jnp.append(start[-1], jnp.where(jnp.isnan(risks), jnp.inf, risks))


@np.errstate(divide="ignore")
def greatest_rate(noise: SgdNoise, beta: float) -> float:
    """At rest, risk makes noise and noise makes risk. The mean is bounded while that round trip gains less than 1."""
    kurtoses = np.append(_CONSTANT, np.full(len(noise.curvatures) - 1, _NORMAL))
    lam, kurtoses = (values[0 if noise.intercept else 1 :] for values in (noise.curvatures, kurtoses))
    low, high = 0.0, 2 * (1 + beta) / lam.max()  # where steps on all the rows diverge
    for _ in range(_HALVINGS):
        rate = (low + high) / 2
        damping = noise.batch_size * (1 - beta) * (2 / (rate * lam) - 1 / (1 + beta))
        low, high = (rate, high) if (1 / (damping - kurtoses).clip(min=0)).sum() < 1 else (low, rate)
    return float(low)
