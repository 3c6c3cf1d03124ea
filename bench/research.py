"""What research scripts do: many steps, many fits, many rates."""

from functools import partial

import jax
import numpy as np
from sklearn.datasets import make_regression

import gradfit
from bench import peers, workloads
from bench.report import ratio, seconds, shown
from bench.timing import error, race


def run(arguments):
    bootstraps = (partial(_bootstrap, "as weights", _by_weights), partial(_bootstrap, "as copied rows", _by_copies))
    generators = (partial(_synthetic, 2_000_000, 10), partial(_synthetic, 1_000, 20_000))
    return {"research": table(partial(_textbook, True), partial(_textbook, False), *bootstraps, _sweep, *generators)}


def table(*jobs):
    """Each job gives its label, our call, the peer's name and call, and a check of the two answers."""
    rows = []
    for job in jobs:
        with jax.enable_x64(True):
            label, ours, peer, theirs, check = job()
            timed = race({"ours": ours, "theirs": theirs})
        row = {"job": label, "gradfit": seconds(timed["ours"].seconds), "peer": peer}
        row |= {"its time": seconds(timed["theirs"].seconds)}
        row["speed-up"] = ratio(timed["theirs"].seconds / timed["ours"].seconds)
        rows.append(shown(row | {"answers": check(timed["ours"].result, timed["theirs"].result)}))
    return rows


def same(ours, theirs):
    difference = max(map(error, np.atleast_2d(ours), np.atleast_2d(theirs)))
    assert difference < 1e-9, difference
    return f"agree to {difference:.0e}"


def _textbook(compress):
    X, y = workloads.dense(1_000_000, 10)
    on_device = jax.device_put((X, y))
    return (
        f"1,000 textbook steps on 1,000,000 × 10, {'compressed' if compress else 'on the rows'}",
        lambda: gradfit.fit(X, y, method="gd", learning_rate=0.01, tol=0, max_steps=1000, compress=compress).theta,
        "jitted loop over the rows",
        lambda: np.asarray(peers.textbook_loop(*on_device, 0.01, 1000)),
        same,
    )


def _synthetic(rows, features):
    def check(ours, theirs):
        assert [part.shape for part in ours] == [part.shape for part in theirs]
        return "the same shape"

    return (
        f"making {rows:,} × {features:,} synthetic values",
        lambda: gradfit.synthetic(rows, features).arrays(),
        "`make_regression`",
        lambda: make_regression(rows, features, noise=1, random_state=0),
        check,
    )


def _bootstrap(label, resampled_fit):
    X, y = workloads.dense(1_000, 5)
    draws = np.random.default_rng(0).integers(0, 1_000, (1_000, 1_000))
    on_device, fits = jax.device_put((X, y, draws)), jax.jit(jax.vmap(resampled_fit, (None, None, 0)))
    return (
        f"1,000 bootstrap fits of 1,000 × 5, {label}",
        lambda: np.asarray(fits(*on_device)),
        "scikit-learn loop",
        lambda: np.array([peers.scikit_learn(X[rows], y[rows]) for rows in draws]),
        same,
    )


def _by_weights(X, y, rows):
    return gradfit.descend(X, y, weights=jax.numpy.bincount(rows, length=len(y))).theta


def _by_copies(X, y, rows):
    return gradfit.descend(X[rows], y[rows]).theta


def _sweep():
    (X, y), rates = workloads.dense(100_000, 10), np.geomspace(1e-4, 1, 100)
    loops = jax.jit(jax.vmap(peers.textbook_loop, (None, None, 0, None)))
    return (
        "100 rates × 1,000 steps on 100,000 × 10",
        lambda: np.array([model.theta for model in gradfit.sweep(X, y, rates, tol=0, max_steps=1000)]),
        "`vmap` over that loop",
        lambda: np.asarray(loops(X, y, rates, 1000)),
        same,
    )
