"""The lasso and its cross-validated path."""

import json
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import celer
import glum
import numpy as np
import scipy.sparse
import skglm
from sklearn.linear_model import Lasso, LassoCV
from sklearn.model_selection import PredefinedSplit

import gradfit
from bench import workloads
from bench.commands import GRADFIT
from bench.peers import theta_of
from bench.report import ratio, seconds, shown
from bench.timing import error, process, race

ACCURACY = 1e-8  # each peer gets the loosest tolerance that reaches this
PEERS = {
    "scikit-learn": lambda X, l1, tol: Lasso(l1, tol=tol, precompute=isinstance(X, np.ndarray) and len(X) > X.shape[1]),
    "skglm": lambda X, l1, tol: skglm.Lasso(l1, tol=tol),
    "celer": lambda X, l1, tol: celer.Lasso(l1, tol=tol),
    "glum": lambda X, l1, tol: glum.GeneralizedLinearRegressor(alpha=l1, l1_ratio=1, gradient_tol=tol),
}


def run(arguments):
    warnings.simplefilter("ignore")
    fits = [_one_fit(*case) for case in ((1_000_000, 100, 0.1), (1_000, 20_000, 0.28), (100_000, 20_000, 0.001, 20))]
    shapes = ((2_000, 50), (100_000, 500), (1_000_000, 100), (20_000, 500, 10))
    files = [_file(rows) for rows in ((1_200_000,) if arguments.quick else (12_000_000, 120_000_000))]
    return {"lasso": fits, "paths": [_path(*shape) for shape in shapes], "paths of files": files}


def problem(rows, features, per_row=None):
    """Correlated columns, of which a tenth matter, or 50 at most."""
    rng, count = np.random.default_rng(0), min(features // 10, 50)
    slopes = np.zeros(features)
    slopes[rng.choice(features, count, replace=False)] = rng.choice([-1, 1], count) * rng.uniform(1, 2, count)
    if per_row is None:
        return gradfit.synthetic(rows, features, condition=3, theta=np.append(1, slopes)).arrays()
    X = scipy.sparse.random_array(
        (rows, features), density=per_row / features, rng=rng, data_sampler=rng.standard_normal
    )
    return scipy.sparse.csc_matrix(X), 1 + X @ slopes + rng.standard_normal(rows)


def _label(rows, features, per_row):
    return f"{rows:,} × {features:,}" + (f", {per_row} a row" if per_row else "")


def _one_fit(rows, features, l1, per_row=None):
    X, y = problem(rows, features, per_row)
    exact = theta_of(Lasso(l1, tol=1e-14, max_iter=10**5).fit(X, y))
    calls = {"gradfit": lambda: gradfit.fit(X, y, l1=l1).theta}
    for name, make in PEERS.items():
        if name != "glum" or features < 1_000:  # it forms the whole Hessian
            tries = (partial(_peer, make, X, y, l1, tol) for tol in np.geomspace(1e-4, 1e-14, 11))
            calls[name] = next((call for call in tries if error(call(), exact) < ACCURACY), None)
    timed = race({name: call for name, call in calls.items() if call})
    assert error(timed["gradfit"].result, exact) < ACCURACY
    row = {"rows × features": _label(rows, features, per_row), "slopes not 0": np.count_nonzero(exact[1:])}
    row |= {name: seconds(each.seconds) for name, each in timed.items()}
    fastest = min(each.seconds for name, each in timed.items() if name != "gradfit")
    return shown(row | {"speed-up": ratio(fastest / timed["gradfit"].seconds)})


def _peer(make, X, y, l1, tol):
    return theta_of(make(X, l1, tol).fit(X, y))


def _path(rows, features, per_row=None):
    (X, y), labels = problem(rows, features, per_row), np.arange(rows) % 5
    timed = race(
        {
            "ours": lambda: (found := gradfit.path(X, y, folds=labels, standardize=False), found.best)[0].scores,
            "theirs": lambda: LassoCV(cv=PredefinedSplit(labels), tol=1e-10).fit(X, y).mse_path_.T,
        }
    )
    ours, theirs = timed["ours"], timed["theirs"]
    difference = abs(theirs.result / ours.result[:, : theirs.result.shape[1]] - 1).max()  # our grid may go on
    assert difference < 1e-6
    row = {"rows × features": _label(rows, features, per_row), "gradfit": seconds(ours.seconds)}
    row |= {"first call": seconds(ours.first), "`LassoCV`": seconds(theirs.seconds)}
    return shown(row | {"speed-up": ratio(theirs.seconds / ours.seconds), "scores differ by": f"{difference:.0e}"})


def _file(rows):
    with tempfile.TemporaryDirectory() as folder:
        path = workloads.table(Path(folder, "table.parquet"), rows, 10)
        began = time.perf_counter()
        output, memory = process(*GRADFIT, "fit", path, "--target", "y", "--l1", "cv", "--json")
        row = {"Parquet rows × 10": f"{rows:,}", "size": f"{path.stat().st_size / 1e9:.1f} GB"}
        row |= {"`gradfit fit --l1 cv`": seconds(time.perf_counter() - began), "peak memory": f"{memory / 1e6:,.0f} MB"}
        assert json.loads(output)["rows"] == rows
        return shown(row)
