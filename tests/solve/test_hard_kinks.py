"""Fits with kinks or corners on inputs where the optimum is ill-conditioned, or a whole set."""

import numpy as np
import pytest
import scipy.optimize
from sklearn.datasets import load_diabetes
from sklearn.linear_model import QuantileRegressor
from sklearn.preprocessing import PolynomialFeatures
from support import distance, problem

import gradfit

BLUR = np.exp(-(((np.linspace(0, 1, 200)[:, None] - np.linspace(0, 1, 80)) / 0.06) ** 2) / 2)
NON_NEGATIVE = {"intercept": False, "bounds": (0, None)}


@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize("seed", [0, 1, 11])
def test_a_deconvolution_is_scipys(seed, noise):
    rng = np.random.default_rng(seed)
    blurred = BLUR @ (rng.random(80) < 0.1) + noise * rng.normal(size=200)
    model = gradfit.fit(BLUR, blurred, **NON_NEGATIVE)
    assert model.converged
    assert distance(model.coef, scipy.optimize.nnls(BLUR, blurred, maxiter=10**6)[0]) < 1e-9


@pytest.mark.filterwarnings("ignore::gradfit.RankWarning", "ignore::gradfit.ConvergenceWarning")
def test_without_the_rows_a_deconvolution_does_not_hide_its_error():
    spikes = 1.0 * (np.random.default_rng(11).random(80) < 0.1)
    for model in (
        gradfit.fit(gradfit.compress(BLUR, BLUR @ spikes), **NON_NEGATIVE),
        gradfit.descend(BLUR, BLUR @ spikes, **NON_NEGATIVE),
    ):
        assert distance(model.theta[1:], spikes) < 100 * model.error


def test_a_lasso_on_products_of_columns_meets_its_conditions():
    X, y = load_diabetes(return_X_y=True, scaled=False)
    X = PolynomialFeatures(2, include_bias=False).fit_transform(X)
    model = gradfit.fit(X, y, l1=0.01)
    gradient, is_free = (model.predict(X) - y) @ (X - X.mean(axis=0)) / len(y), model.coef != 0
    assert model.converged
    np.testing.assert_allclose(gradient[is_free], -0.01 * np.sign(model.coef[is_free]), atol=1e-7)
    assert abs(gradient[~is_free]).max() <= 0.01


@pytest.mark.parametrize("columns", [200, 600])
def test_a_wide_non_negative_fit_converges_and_says_that_it_is_one_of_many(columns):
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(60, columns)), rng.normal(size=60)
    with pytest.warns(gradfit.RankWarning, match="not be unique"):
        model = gradfit.fit(A, b, **NON_NEGATIVE)
    assert model.converged
    assert model.coef.min() == 0
    assert np.linalg.norm(A @ model.coef - b) < 1e-11


@pytest.mark.parametrize("seed", range(12))
def test_medians_by_group_converge_and_name_the_groups_that_tie(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(5), [21, 30, 15, 8, 27])
    y = groups + rng.normal(size=len(groups))
    with pytest.warns(gradfit.RankWarning, match=r"not unique: X\[:, 0\] \(x1\), X\[:, 2\] \(x3\)$"):
        model = gradfit.fit(np.eye(5)[groups][:, 1:], y, loss="absolute")
    medians = np.array([np.median(y[groups == each]) for each in range(5)])
    assert (model.converged, model.cost) == (True, pytest.approx(abs(y - medians[groups]).mean(), rel=1e-12))


def test_a_quantile_of_a_polynomial_of_high_degree_converges():
    t = np.arange(3000.0)
    y = 1e4 + 500 * np.sin(t / 750) + np.random.default_rng(0).exponential(300, len(t))
    basis = np.polynomial.chebyshev.chebvander(t / 1500 - 1, 10)
    least = -scipy.optimize.linprog(-y, A_eq=basis.T, b_eq=np.zeros(11), bounds=(-0.9, 0.1)).fun / len(y)
    model = gradfit.fit(t[:, None] ** np.arange(1, 11), y, loss=gradfit.quantile(0.1))
    assert (model.converged, model.cost) == (True, pytest.approx(least, rel=1e-9))


@pytest.mark.filterwarnings("ignore::gradfit.RankWarning")
@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-3}, {"l1": 1e-3}], ids=str)
@pytest.mark.parametrize("is_wide", [True, False])
def test_huber_with_no_scale_is_the_medians_fit(is_wide, penalty):
    rng = np.random.default_rng(0)
    rare = np.eye(57)[np.append(np.arange(57), rng.integers(0, 57, 25))][:, 1:]
    X = rng.normal(size=(20, 30)) if is_wide else np.c_[rng.normal(size=(82, 4)), rare]
    y = X[:, 0] + rng.normal(size=len(X))
    model = gradfit.fit(X, y, loss="huber", **penalty)
    median = gradfit.fit(X, y, loss="absolute", **{name: value / 1.35 for name, value in penalty.items()})
    assert (model.converged, model.scale) == (True, 0)
    assert model.cost == pytest.approx(1.35 * median.cost, rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("shape", [(100, 6), (20, 30)])
def test_a_quantile_with_l1_is_scikit_learns(shape):
    X, y = problem(*shape, noise=1)
    X, weights = X * np.geomspace(0.1, 10, shape[1]) + 3, np.linspace(0.5, 2, len(y))
    theirs = QuantileRegressor(quantile=0.8, alpha=0.03).fit(X, y, weights)
    model = gradfit.fit(X, y, weights=weights, loss=gradfit.quantile(0.8), l1=0.03)
    assert distance(model.theta, np.append(theirs.intercept_, theirs.coef_)) < 1e-9
    assert ((model.coef == 0) == (abs(theirs.coef_) < 1e-12)).all()
    assert not model.coef.all()


def test_a_quantile_takes_l1_in_a_path_and_in_descend():
    X, y = problem(101, 6, noise=1)
    found = gradfit.path(X, y, values=[1e30, 0.03], loss="absolute")
    np.testing.assert_allclose(found.theta[0], np.append(np.median(y), np.zeros(6)), rtol=1e-10)
    result = gradfit.descend(X.astype(np.float32), y.astype(np.float32), loss="absolute", l1=0.03)
    assert distance(result.theta, found.theta[1]) < 1e-3
