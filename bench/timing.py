"""Timing on a noisy machine, and what the machine can do at best."""

import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_PAUSE = 0.15  # BLAS and OpenMP threads spin for a while after a call, and would slow the next contestant


class Timed(NamedTuple):
    seconds: float  # the median of the warm calls
    first: float
    result: Any


def race(calls, rounds=5, budget=2.0):
    """Call each in turn, round after round. One that takes over `budget` seconds gets fewer rounds.

    The first in `calls` is gradfit's. It always gets a warm call, since its first may be slow only from compiling.
    """
    results, times = {}, {name: [] for name in calls}
    for _ in range(rounds + 1):
        for place, (name, call) in enumerate(calls.items()):
            past = times[name]
            is_slow_peer = place > 0 and len(past) == 1 and past[0] > 5 * budget
            if is_slow_peer or sum(past[1:]) > 2 * budget:
                continue
            count = max(int(0.05 / past[-1]), 1) if past else 1  # a brief call is timed in a batch
            time.sleep(_PAUSE)
            began = time.perf_counter()
            for _ in range(count):
                results[name] = call()
            past.append((time.perf_counter() - began) / count)
    return {name: Timed(float(np.median(past[1:] or past)), past[0], results[name]) for name, past in times.items()}


def process(*command, environment=None):
    """Run a command to its end. Returns its output and its peak resident memory in bytes, on Linux."""
    with tempfile.TemporaryFile("w+") as output:
        child, peak = subprocess.Popen([str(part) for part in command], stdout=output, env=environment), 0
        while child.poll() is None:  # getrusage would count this process's memory as the child's
            with suppress(OSError):
                found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
                peak = int(found[1]) * 1024 if found else peak
            time.sleep(0.005)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)
        output.seek(0)
        return output.read(), peak


def error(theta, exact):
    """Relative, and the worse of all of theta and the slopes alone, so that a large intercept hides nothing."""
    theta = np.asarray(theta, np.float64)
    return max(np.linalg.norm((theta - exact)[part]) / np.linalg.norm(exact[part]) for part in (np.s_[:], np.s_[1:]))


@cache
def bandwidth():
    """Bytes read per second, on all cores."""
    parts = np.array_split(np.ones(10**8), os.cpu_count())
    with ThreadPoolExecutor(len(parts)) as pool:
        calls = {"max": lambda: list(pool.map(np.max, parts)), "dot": lambda: parts[0].base @ parts[0].base}
        return 8e8 / min(timed.seconds for timed in race(calls).values())


@cache
def arithmetic_rate():
    """Float64 operations per second in a large matrix product."""
    matrix = np.ones((3000, 3000))
    other = matrix.copy()
    return 2 * 3000**3 / race({"product": lambda: matrix @ other}, rounds=3)["product"].seconds


def floor(X):
    """The least time for a float64 normal equation: reading the data once, or its products."""
    rows, features = X.shape
    return max((X.nbytes + 8 * rows) / bandwidth(), rows * features**2 / arithmetic_rate())
