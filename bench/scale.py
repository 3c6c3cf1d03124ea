"""Data larger than memory. Each `fit` is a process of its own, so that its peak memory is its own."""

import json
import sys
import tempfile
import time
from pathlib import Path

from sklearn.linear_model import SGDRegressor

import gradfit
from bench import workloads
from bench.commands import GRADFIT
from bench.peers import theta_of
from bench.report import ratio, seconds, shown
from bench.timing import error, process

WHOLE = """
import sys, time, numpy as np, gradfit
data, began = gradfit.synthetic(int(sys.argv[1]), 10), time.perf_counter()
theta = gradfit.fit(data).theta
print([time.perf_counter() - began, float(np.linalg.norm(theta - data.theta) / np.linalg.norm(data.theta))])
"""


def run(arguments):
    streams, files = [], []
    for rows in (10**7, 10**8) if arguments.quick else (10**7, 10**8, 10**9):
        output, memory = process(sys.executable, "-c", WHOLE, rows)
        whole, distance = json.loads(output)
        ours, theirs, their_distance = _side_by_side(gradfit.synthetic(rows, 10))
        row = {"rows × 10": f"{rows:,}", "`fit`, with making the chunks": seconds(whole)}
        row |= {"peak memory": f"{memory / 1e6:,.0f} MB", "without making them": seconds(ours)}
        row |= {"`SGDRegressor.partial_fit`": seconds(theirs), "speed-up": ratio(theirs / ours)}
        streams.append(shown(row | {"errors against the true θ": f"{distance:.0e} and {their_distance:.0e}"}))
    for rows in (1_200_000, 12_000_000) if arguments.quick else (12_000_000, 120_000_000):
        with tempfile.TemporaryDirectory() as folder:
            path = workloads.table(Path(folder, "table.parquet"), rows, 10)
            began = time.perf_counter()
            output, memory = process(*GRADFIT, "fit", path, "--target", "y", "--json")
            row = {"Parquet rows × 10": f"{rows:,}", "size": f"{path.stat().st_size / 1e9:.1f} GB"}
            row |= {"`gradfit fit`": seconds(time.perf_counter() - began), "peak memory": f"{memory / 1e6:,.0f} MB"}
            assert json.loads(output)["rows"] == rows
            files.append(shown(row))
    return {"streams": streams, "large files": files}


def _side_by_side(data):
    """`fit` compresses in the background while it reads. Here it gets a chunk at a time, so no work can hide."""
    total, estimator, ours, theirs = 0, SGDRegressor(penalty=None, random_state=0), 0.0, 0.0
    for X, y in data:
        began = time.perf_counter()
        total += gradfit.compress(X, y)
        between = time.perf_counter()
        estimator.partial_fit(X, y)
        ours, theirs = ours + between - began, theirs + time.perf_counter() - between
    began = time.perf_counter()
    theta = gradfit.fit(total).theta
    ours += time.perf_counter() - began
    assert error(theta, data.theta) < error(theta_of(estimator), data.theta)
    return ours, theirs, error(theta_of(estimator), data.theta)
