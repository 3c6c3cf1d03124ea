"""The default fit on sparse matrices."""

import warnings
from functools import partial

import gradfit
from bench import peers, workloads
from bench.report import ratio, seconds, shown
from bench.timing import error, race


def run(arguments):
    table = []
    for rows, features, per_row in [(500_000, 50_000, 10), (200_000, 3_000, 30)]:
        X, y = workloads.sparse(rows, features, per_row)
        calls = {"gradfit": partial(_fit, X, y), "LSQR, scaled by hand": partial(peers.lsqr, X, y, tol=1e-10)}
        if not arguments.quick:
            calls["scikit-learn, `tol=1e-10`"] = partial(peers.scikit_learn, X, y, tol=1e-10)
        exact, timed = peers.lsqr(X, y, tol=1e-15), race(calls)
        for name, (time, _, theta) in timed.items():
            row = {
                "rows × features": f"{rows:,} × {features:,}, {per_row} a row",
                "solver": name,
                "time": seconds(time),
            }
            row |= {"over gradfit": ratio(time / timed["gradfit"].seconds), "error": f"{error(theta, exact):.0e}"}
            table.append(shown(row))
        assert error(timed["gradfit"].result, exact) < 1e-8
    return {"sparse": table}


def _fit(X, y):
    with warnings.catch_warnings(action="ignore", category=gradfit.RankWarning):  # a rare column may be empty
        return gradfit.fit(X, y).theta
