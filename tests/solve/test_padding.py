"""Shapes are padded to a few sizes. That must spare compilations, and change nothing else."""

import numpy as np
import pytest
from support import compilations, distance, lstsq_theta, no_compilation, problem

import gradfit
from gradfit.solve import padding

OPTIONS = [{}, {"l2": 0.3}, {"intercept": False}, {"weights": np.linspace(0, 2, 3000), "l2": 1e-3, "intercept": False}]


@pytest.mark.parametrize("features", [3, 24])
@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "l2", "no intercept", "all"])
def test_a_padded_fit_agrees_with_one_unpadded(monkeypatch, features, options):
    X, y = problem(3000, features)
    padded = gradfit.fit(X + 1, y, **options)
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


def test_ten_quantiles_and_ten_thresholds_compile_at_most_six_programs(afresh):
    (X, y), before = problem(), compilations()
    for q in np.linspace(0.05, 0.95, 10):
        model = gradfit.fit(X, y, loss=gradfit.quantile(q))
        assert abs((model.predict(X) > y).mean() - q) <= 4 / len(y)
        residuals = gradfit.fit(X, y, loss=gradfit.huber(q / 5)).predict(X) - y
        assert abs(residuals.clip(-q / 5, q / 5).sum()) < 1e-8
    assert compilations() - before <= 6


@pytest.mark.parametrize("size", [8, None])
def test_twelve_row_counts_with_batches_compile_at_most_six_programs(afresh, size):
    before = compilations()
    for rows in np.geomspace(20, 100_000, 12).astype(int):
        X, y = problem(rows)
        model = gradfit.fit(
            X, y, method="sgd", learning_rate=0.1, batch_size=size, sampling="ordered", tol=0, max_steps=1
        )
        theta, design = np.zeros(4), np.c_[np.ones(rows), X]
        for batch in (slice(at, at + model.batch_size) for at in range(0, rows, model.batch_size)):
            theta -= 0.1 * (design[batch] @ theta - y[batch]) @ design[batch] / len(y[batch])
        assert distance(model.theta, theta) < 1e-12
    assert compilations() - before <= 6


@pytest.mark.parametrize("options", [{}, {"learning_rate": 0.1, "tol": 0, "max_steps": 3}], ids=["default", "steps"])
@pytest.mark.filterwarnings("ignore::gradfit.RankWarning")
def test_fewer_rows_than_columns_compile_once(options):
    X, y = problem(100, 120)
    gradfit.fit(X[:3], y[:3], **options)
    with no_compilation():
        models = [gradfit.fit(X[:rows], y[:rows], **options) for rows in (10, 40, 100)]
    assert models[-1].cost == pytest.approx(((models[-1].predict(X) - y) ** 2).mean() / 2, abs=1e-12)
