"""Stochastic descent and unrolled derivatives, beside scikit-learn and the scans that one would write by hand."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import gradfit
from bench import peers, workloads
from bench.research import same, table
from bench.timing import error


def run(arguments):
    scans = [partial(_one_run, *case) for case in ((200_000, 20, 1), (200_000, 20, 32), (20_000, 300, 32), (500, 5, 1))]
    sweeps = [partial(_seeds_and_rates, size) for size in (1, 32)]
    return {"stochastic": table(_to_an_error, *scans, *sweeps, _wide_pass, _new_rows, _unrolled)}


@partial(jax.jit, static_argnums=(4, 5))
def _scan(X, y, rate, seed, size, steps):
    """Batches drawn with replacement, which is the quickest way to write it."""

    def step(theta, rows):
        return theta - rate * jax.grad(_cost)(theta, X[rows], y[rows]), None

    batches = jax.random.randint(jax.random.key(seed), (steps, size), 0, len(y), jnp.int32)
    return jax.lax.scan(step, jnp.zeros(X.shape[1] + 1), batches)[0]


def _cost(theta, X, y):
    return ((theta[0] + X @ theta[1:] - y) ** 2).mean() / 2


def _as_close(exact, ours, theirs):
    """The batches differ, so the answers agree only in how far they hover from the optimum."""
    ours, theirs = (np.median([error(theta, exact) for theta in np.atleast_2d(found)]) for found in (ours, theirs))
    assert ours < 3 * theirs
    return f"errors {ours:.0e} and {theirs:.0e}"


def _to_an_error():
    """gradfit is asked for the error that one epoch of SGDRegressor reaches, the peer's quickest setting."""
    X, y = workloads.dense(1_000_000, 20)
    exact = workloads.exact_theta(X, y)
    reached = error(peers.sgd(X, y, epochs=1), exact)

    def check(ours, theirs):
        assert error(ours, exact) <= error(theirs, exact)
        return _as_close(exact, ours, theirs)

    return (
        '`method="sgd"` on 1,000,000 × 20',
        lambda: gradfit.fit(X, y, method="sgd", tol=reached).theta,
        "`SGDRegressor`, one epoch",
        lambda: peers.sgd(X, y, epochs=1),
        check,
    )


def _one_run(rows, features, size):
    (X, y), steps, rate = gradfit.synthetic(rows, features).arrays(), 200_000 // round(size**0.5), 0.1 / features
    options = {"batch_size": size, "count": "batches", "max_steps": steps, "learning_rate": rate, "tol": 0}
    return (
        f"{steps:,} batches of {size} from {rows:,} × {features}",
        lambda: gradfit.fit(X, y, **options).theta,
        "`lax.scan`",
        lambda: np.asarray(_scan(X, y, rate, 0, size, steps)),
        partial(_as_close, workloads.exact_theta(X, y)),
    )


def _seeds_and_rates(size):
    (X, y), rates, steps = gradfit.synthetic(20_000, 20).arrays(), np.geomspace(1e-3, 2e-2, 20), 20_000 // size**0.5
    options = {"batch_size": size, "count": "batches", "max_steps": int(steps), "tol": 0, "history": False}
    placed = jax.device_put((X, y))
    return (
        f"20 rates × 20 seeds, {steps:,.0f} batches of {size}",
        lambda: np.array([model.theta for model in gradfit.sweep(X, y, rates, seeds=20, **options)]),
        "that scan for each",
        lambda: np.array([_scan(*placed, rate, seed, size, int(steps)) for rate in rates for seed in range(20)]),
        partial(_as_close, workloads.exact_theta(X, y)),
    )


def _numpy_sgd(X, y, rate):
    """One pass in order. X may hold several data sets, which then step together."""
    theta = np.zeros((*X.shape[:-2], X.shape[-1]))
    for row, target in zip(np.moveaxis(X, -2, 0), y.T, strict=True):
        theta -= (rate * (np.vecdot(row, theta) - target))[..., None] * row
    return theta


_ONE_PASS = {"batch_size": 1, "sampling": "ordered", "intercept": False, "tol": 0, "max_steps": 1}


def _wide_pass():
    X, y = gradfit.synthetic(4_000, 3_000).arrays()
    return (
        "one pass of single rows, 4,000 × 3,000",
        lambda: gradfit.fit(X, y, learning_rate=1e-4, **_ONE_PASS).coef,
        "a NumPy loop",
        lambda: _numpy_sgd(X, y, 1e-4),
        same,
    )


def _new_rows():
    data = gradfit.synthetic(4_000, 200)

    def by_hand():
        X, y = map(np.stack, zip(*(data.draw(4_000, seed=seed).arrays() for seed in range(8)), strict=True))
        return _numpy_sgd(X, y, 1e-3)

    return (
        "that on 8 new draws of 4,000 × 200, with making them",
        lambda: np.array([model.coef for model in gradfit.sweep(data, None, [1e-3], seeds=8, **_ONE_PASS)]),
        "a vectorised NumPy loop",
        by_hand,
        same,
    )


def _unrolled():
    X, y = jax.device_put(gradfit.synthetic(10_000, 20, condition=10).arrays())

    def by_hand(rate):
        def step(theta, _):
            return theta - rate * jax.grad(_cost)(theta, X, y), None

        return _cost(jax.lax.scan(step, jnp.zeros(21), length=500)[0], X, y)

    def ours(rate):
        return gradfit.descend(X, y, learning_rate=rate, tol=0, max_steps=500, derivative="unrolled").cost

    ours, by_hand = jax.jit(jax.grad(ours)), jax.jit(jax.grad(by_hand))
    return (
        "the rate's derivative through 500 steps on 10,000 × 20",
        lambda: np.array([float(ours(0.1))] * 2),
        "`jax.grad` of a scan",
        lambda: np.array([float(by_hand(0.1))] * 2),
        same,
    )
