"""Memory and compiled programs stay in proportion to the work."""

import gc
import subprocess
import sys
import tracemalloc
from functools import lru_cache
from pathlib import Path

import jax
import numpy as np
import pytest
from support import distance, lstsq_theta, no_compilation, problem

import gradfit
from gradfit.support import programs

MAPS = Path("/proc/self/maps")


@pytest.mark.skipif(not MAPS.exists(), reason="counts Linux's memory maps")
def test_ever_new_shapes_leave_the_memory_maps_level_and_the_users_programs_alone(monkeypatch):
    monkeypatch.setattr(programs, "_program", lru_cache(2)(programs._program.__wrapped__))
    theirs, counts = jax.jit(lambda values: values + 1), []
    theirs(1.0)
    for rows in range(30, 36):
        gradfit.fit(*problem(rows), learning_rate=0.1, batch_size=10, tol=0, max_steps=1)
        gc.collect()
        counts.append(len(MAPS.read_text().splitlines()))
    assert counts[-1] < counts[1] + 50  # one fit's programs hold more than this
    with no_compilation():
        theirs(1.0)


@pytest.mark.parametrize("options", [{}, {"method": "qr"}, {"l2": 0.1}], ids=str)
def test_memory_is_in_proportion_to_the_targets(options):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((100, 5)), rng.standard_normal((100, 5_000))
    tracemalloc.start()
    model = gradfit.fit(X, y, **options)
    stderr = model.summary(robust=True).stderr
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * y.nbytes
    assert distance(model.theta[:, -1], lstsq_theta(X, y[:, -1], l2=options.get("l2", 0))) < 1e-12
    np.testing.assert_allclose(stderr[:, -1], gradfit.fit(X, y[:, -1], **options).summary(robust=True).stderr)


def test_descend_needs_no_product_of_two_targets():
    program = jax.jit(gradfit.descend).lower(np.ones((100, 5), np.float32), np.ones((100, 5_000), np.float32))
    assert "5000x5000" not in program.as_text()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.processes
def test_a_forked_worker_is_told_at_once_that_it_cannot_compile():
    script = """
import multiprocessing, gradfit
gradfit.synthetic(3, 1).arrays()
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(gradfit.fit, ([1, 2, 3], [1, 2, 4])).get(30)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "get_context('spawn')" in result.stderr.splitlines()[-1]
