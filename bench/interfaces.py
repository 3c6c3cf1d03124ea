"""Each library call, cold and warm, on a small and a large input, beside a peer where there is one."""

import io
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression, Ridge

import gradfit
import gradfit.plot
from bench import peers, workloads
from bench.report import ratio, seconds, shown
from bench.timing import error, race
from gradfit.sklearn import Regressor


class Job(NamedTuple):
    ours: Callable
    peer: str = ""
    theirs: Callable | None = None
    agree: bool = True  # whether both must return the same numbers


def run(arguments):
    table = []
    for rows, features in [(1_000, 10), (250, 4), (400_000, 25)]:
        with tempfile.TemporaryDirectory() as folder, jax.enable_x64(True):
            X, y = workloads.dense(rows, features, "correlated", seed=1)
            jobs = _fits(X, y) | _studies(X, y) | _outputs(X, y, Path(folder))
            for name in ["fit", "Regressor.fit"] if rows == 1_000 else jobs:
                table.append(shown({"call": name, "input": f"{rows:,} × {features}"} | _time(jobs[name])))
    return {"interfaces": table}


def _time(job):
    jax.clear_caches()
    calls = {"ours": job.ours}
    if job.theirs:
        job.theirs()  # or a peer that is slow to compile would be timed cold
        calls["theirs"] = job.theirs
    timed = race(calls, budget=2)
    ours, theirs = timed["ours"], timed.get("theirs")
    row = {"first": seconds(ours.first), "warm": seconds(ours.seconds)}
    if theirs:
        assert not job.agree or error(np.ravel(ours.result), np.ravel(theirs.result)) < 1e-8
        row |= {"peer": job.peer, "its time": seconds(theirs.seconds), "speed-up": ratio(theirs.seconds / ours.seconds)}
    return row


def _fits(X, y):
    weights = np.linspace(1, 2, len(y))
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    frame.insert(0, "kind", np.array(list("abcde"))[np.arange(len(y)) % 5])
    formula = "y ~ " + " + ".join(frame.columns[:-1])
    on_device, design = jax.device_put((X, y)), jax.device_put(peers.with_ones(X))
    return {
        "fit": Job(lambda: gradfit.fit(X, y).theta, "scikit-learn", lambda: peers.scikit_learn(X, y)),
        "fit, weights and l2": Job(
            lambda: gradfit.fit(X, y, weights=weights, l2=0.1).theta,
            "`Ridge`",
            lambda: peers.theta_of(Ridge(0.1 * weights.sum()).fit(X, y, weights)),
        ),
        "fit, frame with text": Job(
            lambda: gradfit.fit(frame, target="y").theta,
            "statsmodels formula",
            lambda: smf.ols(formula, frame).fit().params,
        ),
        "fit, 200 textbook steps": Job(
            lambda: gradfit.fit(X, y, learning_rate=0.01, tol=0, max_steps=200).theta,
            "a jitted loop",
            lambda: np.asarray(peers.textbook_loop(*on_device, 0.01, 200)),
        ),
        "Regressor.fit": Job(
            lambda: Regressor().fit(X, y).coef_, "scikit-learn", lambda: LinearRegression().fit(X, y).coef_
        ),
        "descend": Job(
            lambda: gradfit.descend(*on_device).theta.block_until_ready(),
            "`jnp.linalg.lstsq`",
            lambda: jax.numpy.linalg.lstsq(design, on_device[1])[0].block_until_ready(),
        ),
    }


def _studies(X, y):
    on_device, rates = jax.device_put((X, y)), np.geomspace(1e-3, 0.05, 10)
    loops = jax.jit(jax.vmap(peers.textbook_loop, (None, None, 0, None)))

    return {
        "sweep, 10 rates × 200 steps": Job(
            lambda: [model.theta for model in gradfit.sweep(X, y, rates, tol=0, max_steps=200)],
            "`vmap` over that loop",
            lambda: np.asarray(loops(*on_device, rates, 200)),
        )
    }


def _outputs(X, y, folder):
    model, estimator = gradfit.fit(X, y), LinearRegression().fit(X, y)
    descent = gradfit.fit(X, y, method="gd", history=True, tol=1e-4)

    def summarised(fitted, stderr):
        str(fitted.summary())
        return getattr(fitted, stderr)

    def scatter():
        figure = Figure()
        figure.subplots().scatter(predicted := estimator.predict(X), y - predicted, s=4)
        figure.savefig(io.BytesIO())

    def save_and_load():
        model.save(folder / "model.json")
        return gradfit.load(folder / "model.json").coef

    def pickle_and_load():
        (folder / "model.pickle").write_bytes(pickle.dumps(estimator))
        return pickle.loads((folder / "model.pickle").read_bytes()).coef_

    return {
        "fit and summary": Job(
            lambda: summarised(gradfit.fit(X, y), "stderr"),
            "statsmodels",
            lambda: summarised(sm.OLS(y, sm.add_constant(X)).fit(), "bse"),
        ),
        "predict": Job(lambda: model.predict(X), "scikit-learn", lambda: estimator.predict(X)),
        "save and load": Job(save_and_load, "pickle", pickle_and_load),
        "plot.residuals": Job(
            lambda: gradfit.plot.residuals(model, X, y).savefig(io.BytesIO()), "`scatter`", scatter, agree=False
        ),
        "plot.overview": Job(lambda: gradfit.plot.overview(descent, X, y).savefig(io.BytesIO())),
        "plot.contours": Job(lambda: gradfit.plot.contours(descent, X, y).savefig(io.BytesIO())),
    }
