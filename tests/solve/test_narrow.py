"""The default on a few columns is one compiled call. It must say what the general route says."""

import jax
import numpy as np
import pytest
from support import distance, exact_theta, no_compilation, problem

import gradfit
from gradfit.solve import compiling, routes

OPTIONS = [{}, {"l2": 0.3}, {"intercept": False}, {"weights": np.linspace(0, 2, 3000), "l2": 1e-3, "intercept": False}]


@pytest.mark.parametrize("features", [3, routes._NARROW_COLUMNS])
@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "l2", "no intercept", "all"])
def test_it_agrees_with_the_general_route(monkeypatch, capfd, features, options):
    X, y = problem(3000, features)
    with monkeypatch.context() as patch:
        patch.setattr(routes, "_factored", None)
        narrow = gradfit.fit(X + 1, y, **options)
    monkeypatch.setattr(routes, "_NARROW_COLUMNS", 0)
    general = gradfit.fit(X + 1, y, **options)
    assert (narrow.status, narrow.method) == (general.status, general.method) == ("converged", "whitened gd")
    assert distance(narrow.theta, general.theta) < narrow.error + general.error <= 2e-12
    for name in ("cost", "r_squared", "stderr", "condition"):
        np.testing.assert_allclose(getattr(narrow, name), getattr(general, name), rtol=1e-10)
    assert capfd.readouterr().err == ""  # XLA complains there of a hint that it refuses


def test_it_keeps_to_the_step_limit():
    with pytest.warns(gradfit.ConvergenceWarning, match="after 0 steps"):
        assert not gradfit.fit(*problem(), max_steps=0).theta.any()


def test_collinear_columns_leave_no_nan_for_jax_to_trip_on():
    X, y = problem()
    with jax.debug_nans(True), pytest.warns(gradfit.RankWarning):
        model = gradfit.fit(np.c_[X[:, :2], 0 * y], y)
    assert distance(model.theta[:3], exact_theta(X[:, :2], y)) < 1e-14


def test_a_function_that_fits_in_no_single_kernel_is_compiled_plainly():
    def needs_lapack(values):
        return jax.numpy.linalg.eigvalsh(values.reshape(2, 2))

    compiled = compiling.tiny_jit(needs_lapack, size=4)
    np.testing.assert_allclose(compiled(np.array([2.0, 1, 1, 2])), [1, 3], rtol=1e-6)
    with no_compilation():
        compiled(np.ones(4))


def test_it_ignores_the_callers_matmul_precision():
    X, y = problem(3000, noise=0.01)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        model = gradfit.fit(X, y)
    np.testing.assert_array_equal(model.stderr, gradfit.fit(X, y).stderr)
