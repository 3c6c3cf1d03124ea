"""Whole scripts on small data: the first run ever, a later run, and a warm call within one."""

import os
import sys
import tempfile
from functools import partial

import numpy as np

from bench.report import ratio, seconds, shown
from bench.timing import process, race

DATA = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.standard_normal((2000, 12)) @ (np.eye(12) + 0.3) + 1
y = X @ rng.standard_normal(12) + rng.standard_normal(2000)
"""
OURS, THEIRS = "import gradfit", "from sklearn import linear_model as lm"
SGD = "lm.SGDRegressor(learning_rate='constant', eta0={}, max_iter=5, tol=None).fit(X, y)"
JOBS = {
    "default fit": ("gradfit.fit(X, y)", "lm.LinearRegression().fit(X, y)"),
    "lasso": ("gradfit.fit(X, y, l1=0.1)", "lm.Lasso(0.1).fit(X, y)"),
    "lasso path, 5 folds": ("gradfit.path(X, y, folds=5).best", "lm.LassoCV().fit(X, y)"),
    "quantile": (
        "gradfit.fit(X, y, loss=gradfit.quantile(0.9))",
        "lm.QuantileRegressor(quantile=0.9, alpha=0).fit(X, y)",
    ),
    "mini-batches": ("gradfit.fit(X, y, learning_rate=1e-3, batch_size=32, tol=0, max_steps=5)", SGD.format(1e-3)),
    "sweep of 3 rates": (
        "gradfit.sweep(X, y, [1e-4, 1e-3, 1e-2], tol=0, max_steps=1000)",
        f"[{SGD.format('rate')} for rate in (1e-4, 1e-3, 1e-2)]",
    ),
}
OPTIMIZER = """
import jax, numpy as np, optax
rng, rates = np.random.default_rng(0), np.geomspace(1e-4, 1e-2, 20)
X = rng.standard_normal((20_000, 20))
y = X @ rng.standard_normal(20) + rng.standard_normal(20_000)
def mine(rate):
    return optax.chain(optax.scale_by_rms(), optax.trace(0.5), optax.scale(-rate))
"""
GRIDS = {
    "ours": """
import gradfit
options = dict(batch_size=8, count="batches", sampling="replace", max_steps=40_000, tol=0, history=False)
print(gradfit.sweep(X, y, rates, seeds=20, method=mine, **options).costs.mean())
""",
    "theirs": """
jax.config.update("jax_enable_x64", True)
def cost(theta, X, y):
    return ((theta[0] + X @ theta[1:] - y) ** 2).mean() / 2
@jax.jit
def run(X, y, rate, seed):
    optimizer, theta = mine(rate), np.zeros(21)
    def step(carry, rows):
        update, state = optimizer.update(jax.grad(cost)(carry[0], X[rows], y[rows]), carry[1])
        return (carry[0] + update, state), None
    batches = jax.random.randint(jax.random.key(seed), (40_000, 8), 0, len(y))
    return cost(jax.lax.scan(step, (theta, optimizer.init(theta)), batches)[0][0], X, y)
X, y = jax.device_put((X, y))
print(np.mean([run(X, y, rate, seed) for rate in rates for seed in range(20)]))
""",
}


def run(arguments):
    return {"scripts": [shown(_time(job, *calls)) for job, calls in JOBS.items()], "optimizer script": [_grid()]}


def _grid():
    scripts = {name: partial(_script, OPTIMIZER + code) for name, code in GRIDS.items()}
    ours, theirs = race(scripts, rounds=0).values()
    assert np.isclose(float(ours.result[0]), float(theirs.result[0]), rtol=0.5)
    row = {"job": "20 rates × 20 seeds, 40,000 batches of 8 from 20,000 × 20", "`sweep`": seconds(ours.seconds)}
    return shown(
        row | {"a loop over a jitted scan": seconds(theirs.seconds), "speed-up": ratio(theirs.seconds / ours.seconds)}
    )


def _time(job, ours, theirs):
    with tempfile.TemporaryDirectory() as kept:
        scripts = {
            "later": partial(_script, f"{OURS}\n{DATA}\n{ours}", kept),
            "first": partial(_script, f"{OURS}\n{DATA}\n{ours}"),
            "theirs": partial(_script, f"{THEIRS}\n{DATA}\n{theirs}"),
            "import": partial(_script, "import jax"),
        }
        whole = {name: timed.seconds for name, timed in race(scripts, rounds=3, budget=10).items()}
    names = {}
    exec(f"{OURS}\n{THEIRS}\n{DATA}", names)
    warm = race({code: partial(eval, code, names) for code in (ours, theirs)}, rounds=3)

    def beside(value, other):
        return f"{seconds(value)} ({ratio(value / other)})"

    return {
        "job": job,
        "first run": beside(whole["first"], whole["theirs"]),
        "later run": beside(whole["later"], whole["theirs"]),
        "scikit-learn's script": seconds(whole["theirs"]),
        "`import jax`": seconds(whole["import"]),
        "warm call": beside(warm[ours].seconds, warm[theirs].seconds),
    }


def _script(code, cache=None):
    with tempfile.TemporaryDirectory() as empty:
        return process(sys.executable, "-c", code, environment={**os.environ, "GRADFIT_CACHE": cache or empty})
