"""Shapes are padded to a few sizes. That must spare compilations, and change nothing else."""

import numpy as np
import pytest
from support import compilations, distance, lstsq_theta, no_compilation, problem

import gradfit
from gradfit.solve import padding, plan, prepare

OPTIONS = [{}, {"l2": 0.3}, {"intercept": False}, {"weights": np.linspace(0, 2, 3000), "l2": 1e-3, "intercept": False}]


@pytest.mark.parametrize("features", [3, 24])
@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "l2", "no intercept", "all"])
def test_one_padded_call_agrees_with_the_usual_way_unpadded(monkeypatch, features, options):
    X, y = problem(3000, features)
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "factored", None)
        padded = gradfit.fit(X + 1, y, **options)
    monkeypatch.setattr(plan, "ONE_CALL_COLUMNS", 0)
    monkeypatch.setattr(padding, "_padded_size", lambda size, least: size)
    plain = gradfit.fit(X + 1, y, **options)
    assert (padded.status, padded.method) == (plain.status, plain.method) == ("converged", "whitened gd")
    assert distance(padded.theta, plain.theta) < padded.error + plain.error <= 2e-12
    for name in ("cost", "r_squared", "stderr", "condition"):
        np.testing.assert_allclose(getattr(padded, name), getattr(plain, name), rtol=1e-10)


@pytest.mark.parametrize("options", [{"method": "nesterov", "l2": 0.1}, {"method": "adam"}, {"loss": "huber"}], ids=str)
def test_padding_changes_no_iterate(monkeypatch, options):
    def path():
        return gradfit.fit(*problem(), theta0="random", tol=0, max_steps=5, history=True, **options).history[:3]

    padded = path()
    monkeypatch.setattr(padding, "_padded_size", lambda size, least: size)
    for values, expected in zip(padded, path(), strict=True):
        np.testing.assert_allclose(values, expected, rtol=1e-10, strict=True)


def test_a_hundred_widths_compile_four_times_and_descend_once():
    (X, y), before = problem(300, 100), compilations()
    for features in range(1, 101):
        assert distance(gradfit.fit(X[:, :features], y).theta, lstsq_theta(X[:, :features], y)) < 1e-12
    assert compilations() - before <= 4
    gradfit.descend(X[:, :2], y)
    with no_compilation():
        assert distance(gradfit.descend(X[:77, :9], y[:77]).theta, lstsq_theta(X[:77, :9], y[:77])) < 1e-4
