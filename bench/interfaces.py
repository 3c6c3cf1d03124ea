"""Each library call, cold and warm, on a small and a large input, beside a peer where there is one."""

import io
import pickle
import tempfile
from pathlib import Path

import jax
import jax.test_util
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from sklearn.linear_model import HuberRegressor, LinearRegression, Ridge

import gradfit
import gradfit.plot
from bench import peers, workloads
from bench.report import ratio, seconds, shown
from bench.timing import race
from gradfit.sklearn import Regressor


def run(arguments):
    table = []
    for rows, features in [(1_000, 10), (250, 4), (400_000, 25)]:
        with tempfile.TemporaryDirectory() as folder, jax.enable_x64(True):
            jobs = _jobs(*workloads.dense(rows, features, "correlated", seed=1), Path(folder))
            for name in ["fit"] if rows == 1_000 else jobs:
                ours, peer, theirs = jobs[name]
                jax.clear_caches()
                timed = race({"ours": ours} | ({"theirs": theirs} if peer else {}), budget=1)
                row = {"call": name, "input": f"{rows:,} × {features}", "first": seconds(timed["ours"].first)}
                row["warm"] = seconds(timed["ours"].seconds)
                if peer:
                    row |= {"peer": peer, "its time": seconds(timed["theirs"].seconds)}
                    row["speed-up"] = ratio(timed["theirs"].seconds / timed["ours"].seconds)
                table.append(shown(row))
    return {"interfaces": table}


def _jobs(X, y, folder):
    model, estimator = gradfit.fit(X, y), LinearRegression().fit(X, y)
    weights, rates = np.linspace(1, 2, len(y)), np.geomspace(1e-3, 0.05, 10)
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=np.array(list("abcde"))[np.arange(len(y)) % 5], y=y)
    formula = "y ~ " + " + ".join(frame.columns[:-1])
    on_device, design = jax.device_put((X, y)), jax.device_put(peers.with_ones(X))
    loops = jax.jit(jax.vmap(peers.textbook_loop, (None, None, 0, None)))

    def check_grads():
        jax.test_util.check_grads(lambda theta: gradfit.cost(theta, *on_device), (model.theta + 1,), order=2)

    def scatter():
        figure = Figure()
        figure.subplots().scatter(predicted := estimator.predict(X), y - predicted, s=4)
        figure.savefig(io.BytesIO())

    def save_and_load():
        model.save(folder / "model.json")
        gradfit.load(folder / "model.json")

    def pickle_and_load():
        (folder / "model.pickle").write_bytes(pickle.dumps(estimator))
        pickle.loads((folder / "model.pickle").read_bytes())

    return {
        "fit": (lambda: gradfit.fit(X, y), "scikit-learn", lambda: LinearRegression().fit(X, y)),
        "fit, weights and l2": (
            lambda: gradfit.fit(X, y, weights=weights, l2=0.1),
            "`Ridge`",
            lambda: Ridge(0.1 * weights.sum()).fit(X, y, weights),
        ),
        "fit, Huber": (lambda: gradfit.fit(X, y, loss="huber"), "`HuberRegressor`", lambda: HuberRegressor().fit(X, y)),
        "fit, frame with text": (
            lambda: gradfit.fit(frame, target="y"),
            "statsmodels formula",
            lambda: smf.ols(formula, frame).fit(),
        ),
        "fit and summary": (
            lambda: str(gradfit.fit(X, y).summary()),
            "statsmodels",
            lambda: str(sm.OLS(y, sm.add_constant(X)).fit().summary()),
        ),
        "Regressor.fit": (lambda: Regressor().fit(X, y), "scikit-learn", lambda: LinearRegression().fit(X, y)),
        "predict": (lambda: model.predict(X), "scikit-learn", lambda: estimator.predict(X)),
        "descend": (
            lambda: gradfit.descend(*on_device).theta.block_until_ready(),
            "`jnp.linalg.lstsq`",
            lambda: jax.numpy.linalg.lstsq(design, on_device[1])[0].block_until_ready(),
        ),
        "sweep, 10 rates × 200 steps": (
            lambda: gradfit.sweep(X, y, rates, tol=0, max_steps=200),
            "`vmap` over a loop",
            lambda: loops(*on_device, rates, 200).block_until_ready(),
        ),
        "verify": (lambda: gradfit.verify(X, y), "`check_grads`, one direction", check_grads),
        "plot.residuals": (lambda: gradfit.plot.residuals(model, X, y).savefig(io.BytesIO()), "`scatter`", scatter),
        "save and load": (save_and_load, "pickle", pickle_and_load),
    }
