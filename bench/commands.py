"""Whole processes: each command, beside a script with pandas and scikit-learn."""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from bench import workloads
from bench.report import ratio, seconds, shown
from bench.timing import error, process, race

GRADFIT = (sys.executable, "-m", "gradfit")
READ = """
import sys, pandas as pd
from sklearn.linear_model import LinearRegression
frame = pd.read_parquet(sys.argv[1]) if sys.argv[1].endswith("parquet") else pd.read_csv(sys.argv[1])
y = frame.pop("y")
"""
FIT = READ + "model = LinearRegression().fit(frame, y); print([float(model.intercept_), *model.coef_.tolist()])"
PREDICT = READ + "pd.Series(frame.to_numpy() @ frame.iloc[0].to_numpy()).to_csv(sys.stdout, index=False)"


def run(arguments):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["GRADFIT_CACHE"] = name  # so that each first run finds nothing compiled
        small, medium = (workloads.table(folder / f"{rows}.csv", rows, 10) for rows in (200, 1_000_000))
        model = folder / "model.json"
        jobs = [("`gradfit --help`", ["--help"], None), ("`fit`, 200 rows of CSV", ["fit", small], FIT)]
        if not arguments.quick:
            large = workloads.table(folder / "large.csv", 5_000_000, 10)
            parquet = workloads.table(folder / "large.parquet", 12_000_000, 10)
            jobs += [(f"`fit`, {_size(path)} of {path.suffix[1:]}", ["fit", path], FIT) for path in (large, parquet)]
        jobs += [
            ("`fit --save`, 200 rows", ["fit", small, "--save", model], None),
            ("`predict`, 200 rows", ["predict", model, small], PREDICT),
            ("`predict`, 1,000,000 rows", ["predict", model, medium], PREDICT),
            ("`verify`", ["verify"], None),
            ("`bench`, 100,000 × 10", ["bench", "--rows", "1e5"], None),
            ("`demo`", ["demo", "--plot", folder / "demo.png"], None),
        ]
        return {"commands": [shown(_time(*job)) for job in jobs]}


def _time(label, arguments, script):
    options = ["--target", "y", "--json"] if arguments[0] == "fit" else []
    calls = {"ours": partial(process, *GRADFIT, *arguments, *options)}
    if script:
        calls["theirs"] = partial(process, sys.executable, "-c", script, arguments[-1])
    timed = race(calls, budget=8)
    row = {"command": label, "first": seconds(timed["ours"].first), "later": seconds(timed["ours"].seconds)}
    row["memory"] = f"{timed['ours'].result[1] / 1e6:,.0f} MB"
    if script is FIT:
        ours, theirs = (json.loads(timed[name].result[0]) for name in calls)
        assert error([ours["intercept"], *ours["coef"].values()], np.array(theirs)) < 1e-8
    if script:
        row["pandas and scikit-learn"] = seconds(timed["theirs"].seconds)
        row["speed-up"] = ratio(timed["theirs"].seconds / timed["ours"].seconds)
    return row


def _size(path):
    return f"{path.stat().st_size / 1e9:.1f} GB"
