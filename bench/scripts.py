"""Whole scripts on small data: the first run ever, a later run, and a warm call within one."""

import os
import sys
import tempfile
from functools import partial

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


def run(arguments):
    return {"scripts": [shown(_time(job, *calls)) for job, calls in JOBS.items()]}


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
