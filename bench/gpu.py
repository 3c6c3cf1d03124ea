"""The core tests on a GPU, then fits of GPU arrays beside PyTorch, CuPy and JAX's own solver.

Each case is a process of its own, so one that fails or hangs loses no other.
"""

import json
import os
import subprocess
import sys
import time

from bench.report import TIMINGS, ratio, seconds, shown

SECONDS = 450  # for everything
TEST_SECONDS = 100
CASE_SECONDS = 60
TESTS = ["tests/data/test_gpu.py", "tests/data/test_devices.py", "tests/core/test_loop.py", "tests/core/test_cost.py"]
CASES = [  # the most telling first, in case time runs out
    (200_000_000, 10, "float64"),
    (20_000_000, 100, "float64"),
    (20_000_000, 100, "float64", "ill-conditioned"),
    (100_000_000, 10, "float64", "textbook steps"),
    (20_000_000, 30, "float64", "mini-batches"),
    (400_000, 5_000, "float64"),
    (20_000_000, 30, "float64", "sweep"),
    (20_000_000, 100, "float64", "lasso path"),
    (20_000_000, 20, "float64", "quantile"),
    (400_000_000, 10, "float32"),
    (1_000_000, 1_000, "float64"),
    (130_000_000, 30, "float64"),
    (1_000_000, 1_000, "float32"),
    (500_000_000, 1, "float64"),
    (5_000_000, 10, "float64"),
    (1_000_000, 100, "float32"),
]
QUICK_CASES = [(200_000, 10, "float32"), (5_000, 600, "float64")]
QUICK_CASES += [(200_000, 10, *case[2:]) for case in CASES if len(case) > 3]
ACCURATE = 1e-8


def run(arguments):
    deadline = time.monotonic() + SECONDS
    tests = _child(["pytest", "-q", "-o", "addopts=--import-mode=importlib", *TESTS], TEST_SECONDS)
    print(tests.stdout[-4000:], tests.stderr[-1000:], file=sys.stderr, flush=True)
    table = []
    for rows, features, dtype, *job in QUICK_CASES if arguments.quick else CASES:
        limit = min(deadline - time.monotonic(), CASE_SECONDS)
        case = _child(["bench.gpu_case", arguments.device, str(rows), str(features), dtype, *job], limit)
        table.append(
            shown(
                {"rows × features": f"{rows:,} × {features:,}", "dtype": dtype, "job": (*job, "default")[0]}
                | _cells(case)
            )
        )
        if time.monotonic() > deadline:
            break
    return {"gpu tests": [{"tests": _last_line(tests.stdout or tests.stderr)}], "gpu": table}


def _child(command, limit):
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # leaves room for the peers
    options = {"cwd": TIMINGS.parents[1], "env": environment, "capture_output": True, "timeout": max(limit, 0.01)}
    try:
        ended = subprocess.run([sys.executable, "-m", *command], **options)
    except subprocess.TimeoutExpired as stopped:
        ended = subprocess.CompletedProcess(command, 1, stopped.stdout or b"", b"out of time")
    return subprocess.CompletedProcess(command, ended.returncode, ended.stdout.decode(), ended.stderr.decode())


def _cells(case):
    """From the lines that a case printed before it ended."""
    found = {}
    for line in case.stdout.splitlines():
        found |= json.loads(line) if line.startswith("{") else {}
    cells = {"card": found.pop("card", "")}
    read_seconds = found.pop("read seconds", None)
    for name, timed in found.items():
        cells[name] = timed if isinstance(timed, str) else seconds(timed["seconds"]) + _flaw(timed["error"])
    accurate = {name: t["seconds"] for name, t in found.items() if isinstance(t, dict) and t["error"] < ACCURATE}
    if ours := accurate.pop("gradfit", None):
        cells["speed-up"] = ratio(min(accurate.values()) / ours) if accurate else "no accurate peer"
        cells["reads' worth"] = f"{ours / read_seconds:.1f}"
    if case.returncode:
        cells["failure"] = _last_line(case.stderr)
    return cells


def _flaw(error):
    return "" if error < ACCURATE else f" (error {error:.0e})"


def _last_line(text):
    return text.strip().rpartition("\n")[2][:200]
