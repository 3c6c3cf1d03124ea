"""Data larger than memory. Each run is a process of its own, so that its peak memory is its own."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import gradfit
from bench import workloads
from bench.commands import GRADFIT
from bench.report import seconds, shown
from bench.timing import error, process


def run(arguments):
    streams, files = [], []
    for rows in (10**7, 10**8) if arguments.quick else (10**7, 10**8, 10**9):
        for solver in ("gradfit", "SGDRegressor.partial_fit"):
            output, memory = process(sys.executable, "-m", "bench.scale", solver, rows)
            fitting, making, distance = json.loads(output)
            row = {"rows × 10": f"{rows:,}", "solver": solver, "fitting": seconds(fitting)}
            row |= {"making the chunks": seconds(making), "peak memory": f"{memory / 1e6:,.0f} MB"}
            streams.append(shown(row | {"distance from the true θ": f"{distance:.1e}"}))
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


def _fit_chunks(solver, rows):
    """gradfit fits in the background while it reads, so it gets one chunk at a time here: no work can hide."""
    data, fitting, began = gradfit.synthetic(rows, 10), 0.0, time.perf_counter()
    if solver == "gradfit":
        total = 0
    else:
        from sklearn.linear_model import SGDRegressor

        total = SGDRegressor(penalty=None, random_state=0)
    for X, y in data:
        start = time.perf_counter()
        total = total + gradfit.compress(X, y) if solver == "gradfit" else total.partial_fit(X, y)
        fitting += time.perf_counter() - start
    start = time.perf_counter()
    theta = gradfit.fit(total).theta if solver == "gradfit" else np.append(total.intercept_, total.coef_)
    fitting += time.perf_counter() - start
    return fitting, time.perf_counter() - began - fitting, error(theta, data.theta)


if __name__ == "__main__":
    print(json.dumps(_fit_chunks(sys.argv[1], int(sys.argv[2]))))
