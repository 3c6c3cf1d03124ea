"""A seeded suite of right gradients, each with planted mistakes. The tests run a part of it."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gradfit

# Each loss's value in JAX, and its slope in either library.
LOSSES = {
    "squared": (lambda r: r**2 / 2, lambda xp, r: r),
    "huber": (lambda r: jnp.where(abs(r) <= 1, r**2 / 2, abs(r) - 0.5), lambda xp, r: xp.clip(r, -1, 1)),
    "absolute": (jnp.abs, lambda xp, r: xp.sign(r)),
    "log-cosh": (lambda r: jnp.logaddexp(r, -r), lambda xp, r: xp.tanh(r)),
    "pinball": (lambda r: jnp.maximum(0.1 * r, -0.9 * r), lambda xp, r: xp.where(r > 0, 0.1, -0.9).astype(r.dtype)),
}
SHAPES = [(12, 1), (100, 3), (2_000, 6), (30_000, 4), (60, 80)]
# What each mistake's diagnosis must say.
MISTAKES = {
    "2": "2 times",
    "half": "½ of",
    "m": "m = ",
    "1/m": "1/m",
    "m/(m-1)": "m/(m − 1)",
    "sign": "wrong sign",
    "no intercept": "intercept out",
    "intercept last": "intercept to be last",
    "no penalty": "leaves out",
    "penalised intercept": "intercept",
    "no weights": "ignores the weights",
    "lost": "has lost",
    "permuted": "another order",
    "nan": "NaN",
    "one entry": "differs",
}


class Case(NamedTuple):
    label: str
    X: np.ndarray
    y: np.ndarray
    options: dict  # for verify
    cost: Callable  # the same cost as a JAX function of (theta, X, y), for the peers
    gradient: Callable  # of a mistake's name, or None, giving a function of (theta, X, y)
    mistakes: list[str]
    precision: type  # that the gradient computes in, with JAX's default settings


def case(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    (m, n), loss = shapes[rng.integers(len(shapes))], str(rng.choice(list(LOSSES)))
    dtype, library = rng.choice([np.float64, np.float32]), str(rng.choice(["numpy", "jax", "jax, then numpy"]))
    penalty, columns = str(rng.choice(["none", "l2", "l1"])), str(rng.choice(["plain", "scaled", "offset", "counts"]))
    has_own_cost = penalty == "l1" or rng.random() < 0.3

    X = rng.integers(0, 3, (m, n)) * 1.0 if columns == "counts" else rng.standard_normal((m, n))
    y = X @ rng.standard_normal(n) / n**0.5 + rng.standard_normal(m) + 0.5
    if columns == "counts":
        y = y.round()  # zeros and ones put residuals on the kinks at θ = 0
    if columns == "scaled":
        X, y = X * 10.0 ** rng.integers(-3, 4, n), y * 10.0 ** rng.integers(-4, 5)
    if columns == "offset":
        X, y = X + 10.0 ** rng.integers(1, 6, n), y + 10.0 ** rng.integers(0, 5)
    X, y = X.astype(dtype), y.astype(dtype)
    weights = None if has_own_cost or rng.random() < 0.5 else rng.uniform(0, 3, m).astype(dtype)
    l2, l1 = 0.25 if penalty == "l2" else 0.0, 0.125 if penalty == "l1" else 0.0

    def gradient(mistake):
        def of(theta, X, y):
            xp, shares = np if library == "numpy" else jnp, None if mistake == "no weights" else weights
            theta, X = xp.asarray(np.roll(theta, 1) if mistake == "intercept last" else theta), xp.asarray(X)
            slopes = LOSSES[loss][1](xp, (0 if mistake == "no intercept" else theta[0]) + X @ theta[1:] - y)
            slopes = slopes / m if shares is None else slopes * shares / shares.sum()
            found = xp.concatenate([slopes.sum(keepdims=True), slopes @ X])
            if library == "jax, then numpy":
                xp, found, theta = np, np.float64(found), np.float64(theta)
            penalised = xp.where(xp.arange(n + 1) >= (0 if mistake == "penalised intercept" else 1), theta, 0)
            if mistake != "no penalty":
                found = found + l2 * penalised + l1 * xp.sign(penalised)
            return _spoilt(found, mistake, m)

        return of

    cost = _cost(loss, l2, l1)
    options = {"cost": cost} if has_own_cost else {"loss": _loss(loss), "l2": l2, "weights": weights}
    left_out = ["no weights"] if weights is None else []
    left_out += ["no penalty", "penalised intercept"] if penalty == "none" else []
    left_out += ["penalised intercept"] if penalty == "l1" else []
    return Case(
        label=f"{seed}: {m} × {n} {columns} {dtype.__name__}, {library}, {loss}, {penalty}, own cost {has_own_cost}",
        X=X,
        y=y,
        options=options,
        cost=lambda theta, X, y: cost(theta, X, y, weights),
        gradient=gradient,
        mistakes=[name for name in MISTAKES if name not in left_out],
        precision=dtype if library == "numpy" else np.float32,
    )


def can_show(case, mistake, report):
    """Whether, at one of the report's points, the mistake moves an entry by 1,000 times the function's precision.

    That is measured against the entry's largest size at these points.
    """
    with jax.enable_x64(True), np.errstate(all="ignore"):
        data = np.float64(case.X), np.float64(case.y)
        right, wrong = (
            [case.gradient(name)(np.float64(at), *data) for at in report.points] for name in (None, mistake)
        )
        right, wrong = np.array(right), np.array(wrong)
    return not (abs(wrong - right) <= 1000 * np.finfo(case.precision).eps * abs(right).max(axis=0)).all()


def _loss(name):
    return {"squared": "squared", "huber": gradfit.huber(1.0)}.get(name) or LOSSES[name][0]


@cache  # so that each compiles once
def _cost(loss, l2, l1):
    def cost(theta, X, y, weights=None):
        losses = LOSSES[loss][0](theta[0] + X @ theta[1:] - y)
        return jnp.average(losses, weights=weights) + l2 / 2 * theta[1:] @ theta[1:] + l1 * abs(theta[1:]).sum()

    return cost


def _spoilt(gradient, mistake, m):
    if mistake is None:
        return gradient
    gradient = np.array(gradient)
    factors = {"2": 2, "half": 0.5, "m": m, "1/m": 1 / m, "m/(m-1)": m / (m - 1), "sign": -1}
    if mistake == "intercept last":
        return np.roll(gradient, -1)
    if mistake == "permuted":
        gradient[[0, -1]] = gradient[[-1, 0]]
    gradient[-1] *= {"lost": 0, "nan": np.nan, "one entry": 1.01}.get(mistake, 1)
    return gradient * factors.get(mistake, 1)
