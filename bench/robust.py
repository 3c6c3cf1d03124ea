"""Huber and quantile fits, in memory and from a large file."""

import json
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import HuberRegressor
from statsmodels.regression.quantile_regression import QuantReg

import gradfit
from bench import workloads
from bench.commands import GRADFIT
from bench.peers import theta_of
from bench.report import seconds, shown
from bench.research import table
from bench.timing import error, process

SHAPES = ((5_000, 10), (200_000, 20), (1_000_000, 20))


def run(arguments):
    warnings.simplefilter("ignore")
    jobs = [partial(_huber, *shape) for shape in SHAPES]
    jobs += [partial(_quantile, q, *shape) for shape in SHAPES for q in (0.5, 0.9)]
    return {"robust": table(*jobs), "robust files": _files(6_000_000 if arguments.quick else 60_000_000)}


def problem(rows, features):
    X, y = gradfit.synthetic(rows, features, condition=3, noise=0).arrays()
    return X, y + np.random.default_rng(0).standard_t(3, rows)


def _near(ours, theirs):
    """The peers stop sooner, by their own default rules."""
    assert error(theirs, ours) < 1e-2
    return f"differ by {error(theirs, ours):.0e}"


def _huber(rows, features):
    X, y = problem(rows, features)
    return (
        f"Huber, {rows:,} × {features}",
        lambda: gradfit.fit(X, y, loss="huber").theta,
        "`HuberRegressor`",
        lambda: theta_of(HuberRegressor(alpha=0).fit(X, y)),
        _near,
    )


def _quantile(q, rows, features):
    X, y = problem(rows, features)
    design, loss = np.c_[np.ones(rows), X], gradfit.quantile(q)

    def check(ours, theirs):
        assert loss(design @ ours - y).mean() <= loss(design @ theirs - y).mean() * (1 + 1e-13)
        return _near(ours, theirs)

    return (
        f"quantile {q}, {rows:,} × {features}",
        lambda: gradfit.fit(X, y, loss=loss).theta,
        "`QuantReg`",
        lambda: QuantReg(y, design).fit(q).params,
        check,
    )


def _files(rows):
    found = []
    with tempfile.TemporaryDirectory() as folder:
        path = workloads.table(Path(folder, "table.parquet"), rows, 10)
        for loss in ("squared", "huber", "absolute"):
            began = time.perf_counter()
            output, memory = process(*GRADFIT, "fit", path, "--target", "y", "--loss", loss, "--json")
            assert json.loads(output)["converged"]
            row = {"`--loss`": loss, "Parquet": f"{rows:,} × 10, {path.stat().st_size / 1e9:.1f} GB"}
            found.append(
                shown(row | {"time": seconds(time.perf_counter() - began), "peak memory": f"{memory / 1e6:,.0f} MB"})
            )
    return found
