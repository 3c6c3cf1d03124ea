"""The route through 8-bit products, and compression by whitening. `GRADFIT_CASES` sets the number of seeded cases."""

import os
import warnings

import jax
import numpy as np
import pytest
from support import distance, exact_theta, lstsq_theta, problem

import gradfit
from gradfit import routes
from gradfit.data import compressed, source

ROUTE = "preconditioned cg"
X, y = problem(3000, 40, condition=5)


@pytest.fixture(autouse=True)
def narrow_data_takes_it(monkeypatch):
    monkeypatch.setattr(routes, "BYTE_COLUMNS", {"dense": 30, "device": 30})
    monkeypatch.setattr(source, "has_byte_instructions", lambda: True)


def hard_problem(seed):
    """Each kind of trouble is planted in some, at a strength from harmless to hopeless."""
    rng = np.random.default_rng(seed)
    n = int(rng.choice([70, 150, 650]))
    m = n * int(rng.choice([4, 12]))
    X, link = rng.standard_normal((m, n)), rng.choice([0, 0.5, 0.9])
    for column in range(1, n):
        X[:, column] = link * X[:, column - 1] + (1 - link**2) ** 0.5 * X[:, column]
    if rng.random() < 0.4:
        X[rng.integers(m, size=3)] *= 10 ** rng.uniform(0, 3)
    if rng.random() < 0.4:
        X[:, -8:-4] = rng.random((m, 4)) < 10 ** rng.uniform(-2.5, -0.5)
        X[rng.choice(m, 4, replace=False), np.arange(-8, -4)] = 1
    if rng.random() < 0.5:  # past the columns of the first glance
        mixed = X[:, rng.integers(n - 8, size=rng.choice([1, 2, 20]))].mean(axis=1)
        X[:, -1] = mixed + 10 ** rng.uniform(-4, 0) * rng.standard_normal(m)
    if rng.random() < 0.5:
        X = (X + rng.choice([0, 1e2]) * rng.random(n)) * 10 ** rng.uniform(-3, 3, n)
    y = (
        5
        + (X - X.mean(axis=0)) / X.std(axis=0) @ rng.standard_normal(n)
        + rng.choice([0.01, 1, 30]) * rng.standard_t(3, m)
    )
    return X, y, rng.exponential(size=m) if rng.random() < 0.3 else np.ones(m)


def true_error(theta, X, y, weights):
    """Of the slopes in standard units, by a Newton step from a gradient in extended precision."""
    shares = np.longdouble(weights) / np.longdouble(weights).sum()
    centred = X - shares @ X
    spread = np.sqrt(shares @ centred**2)
    gradient = (shares * (centred @ theta[1:] - (y - shares @ y))) @ centred / spread
    standard = np.float64(centred / spread * shares[:, None] ** 0.5)
    return np.linalg.norm(np.linalg.solve(standard.T @ standard, np.float64(gradient))) / np.linalg.norm(
        theta[1:] * spread
    )


def test_the_true_error_is_never_above_the_reported_one():
    taken, cases = 0, int(os.environ.get("GRADFIT_CASES", 16))
    for seed in range(cases):
        X, y, weights = hard_problem(seed)
        model = gradfit.fit(X, y, weights=weights if np.ptp(weights) else None)
        own_rounding = min(np.finfo(np.longdouble).eps * model.condition**2, 1e-13) + 1e-16  # of `true_error`
        assert true_error(model.theta, X, y, weights) - own_rounding <= model.error < 1e-10, (seed, model)
        taken += model.method == ROUTE
    assert cases / 5 < taken < cases


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 0.3}, {"weights": np.arange(3000) % 3}, {"theta0": np.ones(41)}, {"device": jax.devices()[0]}],
    ids=lambda options: "".join(options),
)
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, np.float32])
def test_it_gives_the_least_squares_answer(options, layout):
    given = layout(X + 3)
    model = gradfit.fit(given, y, history=True, **options)
    assert (model.method, model.status, model.is_compressed) == (ROUTE, "converged", False)
    expected = lstsq_theta(np.float64(given), y, options.get("weights"), options.get("l2", 0))
    assert distance(model.theta, expected) < 1e-10
    assert (np.diff(model.history.cost) <= 1e-15).all()
    with jax.enable_x64(True):
        assert model.cost == pytest.approx(
            gradfit.cost(model.theta, given, y, options.get("weights"), options.get("l2", 0))
        )


def test_several_targets_no_intercept_float32_and_a_step_limit():
    targets = np.c_[y, 1e6 * y[::-1]]
    model = gradfit.fit(X, targets, intercept=False)
    assert (model.method, model.intercept.tolist()) == (ROUTE, [0, 0])
    np.testing.assert_allclose(model.coef, np.linalg.lstsq(X, targets)[0], rtol=1e-7)
    single = gradfit.fit(X, y, dtype="float32")
    assert (single.method, single.theta.dtype, single.converged) == (ROUTE, np.float32, True)
    with pytest.warns(gradfit.ConvergenceWarning):
        short = gradfit.fit(X, y, max_steps=1)
    assert gradfit.fit(X, y, resume=short, max_steps=20).converged


def test_rows_on_several_devices_take_it_too():
    with jax.enable_x64(True):
        placed = jax.device_put((X, y), jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows")))
    model = gradfit.fit(*placed)
    assert (model.method, distance(model.theta, lstsq_theta(X, y)) < 1e-10) == (ROUTE, True)


def test_its_statistics_are_the_factors_until_the_rows_change():
    own = X.copy()
    model, later, direct = gradfit.fit(own, y), gradfit.fit(own, y), gradfit.fit(X, y, method="qr")
    np.testing.assert_allclose(model.summary(robust=True).stderr, direct.summary(robust=True).stderr, rtol=1e-8)
    assert model.condition == pytest.approx(direct.condition, rel=0.3)
    own[5, 5] += 0.1
    assert np.isnan(later.r_squared)


def test_collinear_and_bad_rows_are_handed_on():
    with pytest.warns(gradfit.RankWarning):
        assert gradfit.fit(np.c_[X, X[:, 0] + X[:, 1]], y).method != ROUTE
    with pytest.raises(ValueError, match="NaN at row 1, column 0"):
        gradfit.fit(np.where(np.arange(3000)[:, None] == 1, np.nan, X), y)


@pytest.mark.parametrize(("condition", "noise", "rows"), [(1e4, 0.1, 14_000), (3, 1e-9, 14_000), (1e5, 1e-3, 20_001)])
def test_whitened_products_are_as_good_as_qr(condition, noise, rows, monkeypatch):
    X, y = problem(rows, 4, condition, noise)
    X, weights = np.c_[X + 50, np.full(rows, 7.0)], np.arange(rows) % 3
    with warnings.catch_warnings(action="ignore", category=gradfit.RankWarning):
        by_qr = gradfit.fit(X, y, weights=weights, method="qr")
        monkeypatch.setattr(compressed, "compress_by_qr", None)
        model = gradfit.fit(gradfit.compress(X, y, weights))
    exact = exact_theta(X[:, :4], y, weights)[1:]
    assert distance(model.coef[:4], exact) < max(10 * distance(by_qr.coef[:4], exact), 1e-14)
    assert model.cost == pytest.approx(by_qr.cost, rel=1e-4)
