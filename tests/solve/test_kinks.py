"""The lasso, the elastic net and bounds."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from sklearn.linear_model import ElasticNet, Lasso
from support import distance, lstsq_theta, problem

import gradfit
from gradfit.sklearn import Regressor

X, y = problem(features=12, condition=10, noise=0.5)
WEIGHTS = np.linspace(0, 2, 200)
TIGHT = {"tol": 1e-15, "max_iter": 100_000}


def theta_of(estimator):
    return np.append(estimator.intercept_, estimator.coef_)


def assert_same_with_the_same_zeros(theta, expected, within=1e-9):
    assert distance(theta, expected) < within
    assert ((np.asarray(theta) == 0) == (expected == 0)).all()


@pytest.mark.parametrize(
    "options", [{}, {"method": "gd"}, {"method": "nesterov"}, {"learning_rate": 0.5}, {"compress": False}], ids=str
)
def test_the_lasso_and_the_elastic_net_are_scikit_learns(options):
    lasso = gradfit.fit(X, y, l1=0.03, weights=WEIGHTS, **options)
    assert_same_with_the_same_zeros(lasso.theta, theta_of(Lasso(0.03, **TIGHT).fit(X, y, WEIGHTS)))
    assert 2 < (lasso.coef == 0).sum() < 10
    assert lasso.converged
    net = gradfit.fit(X, y, l1=0.03, l2=0.01, intercept=False, **options)
    expected = ElasticNet(0.04, l1_ratio=0.75, fit_intercept=False, **TIGHT).fit(X, y)
    assert_same_with_the_same_zeros(net.theta, theta_of(expected))
    with jax.enable_x64(True):
        assert net.cost == pytest.approx(float(gradfit.cost(net.theta, X, y, l2=0.01, l1=0.03)))


@pytest.mark.parametrize("tol", [1e-2, 1e-5])
def test_converged_bounds_the_error_in_theta(tol):
    exact, model = gradfit.fit(X, y, l1=0.003), gradfit.fit(X, y, l1=0.003, method="gd", tol=tol)
    assert tol / 10 < distance(model.coef * X.std(axis=0), exact.coef * X.std(axis=0)) <= tol


def test_bounds_are_scipys_and_are_met_exactly():
    lower, upper = np.resize([-0.3, 0.1, -np.inf], 12), 0.7
    model = gradfit.fit(X, y, bounds=(lower, upper))
    limits = np.append(-np.inf, lower), np.append(np.inf, np.full(12, upper))
    expected = scipy.optimize.lsq_linear(np.c_[np.ones(200), X], y, limits, "bvls", tol=1e-15)
    assert distance(model.theta, expected.x) < 1e-10
    assert ((model.coef == upper).astype(int) - (model.coef == lower)).tolist() == expected.active_mask[1:].tolist()
    assert "bounds restrict" in str(model.summary())
    assert np.isnan(model.stderr).all()


def test_a_constant_column_sits_at_its_bound():
    model = gradfit.fit(np.c_[X[:, :2], np.full(200, 3.0)], y, l1=[0, 0, 1], bounds=([None, None, 2], None))
    assert distance(model.theta, np.append(lstsq_theta(X[:, :2], y), 2) - [6, 0, 0, 0]) < 1e-12


@pytest.mark.parametrize("options", [{"l1": 0.05, "l2": 0.1}, {"l2": 0.1}, {"l2": 0.1, "method": "svrg"}], ids=str)
def test_standardize_is_the_fit_of_standardized_columns(options):
    units = np.geomspace(1e-4, 1e4, 12)
    model = gradfit.fit((X + 5) * units, y, standardize=True, **options)
    assert distance(model.coef * units * X.std(axis=0), gradfit.fit(X / X.std(axis=0), y, **options).coef) < 1e-9


def test_a_penalty_for_each_slope_is_a_change_of_units():
    factors = np.linspace(0.5, 2, 12)
    for l1 in (0, 0.02):
        model = gradfit.fit(X, y, l1=l1 * factors, l2=0.1 * factors**2)
        assert distance(model.coef * factors, gradfit.fit(X / factors, y, l1=l1, l2=0.1).coef) < 1e-10


def violation(model, X, y, l1, lower=-np.inf, upper=np.inf, slope_of=lambda residual: residual):
    """Of the optimality conditions, in units of each column's and y's spread."""
    X, slopes = np.asarray(X, np.longdouble), model.coef
    pulls = slope_of(model.intercept + X @ slopes - y)
    gradient = (X - X.mean(axis=0)).T @ pulls / len(y)
    up = np.where(slopes < upper, -gradient - np.where(slopes >= 0, l1, -l1), 0)
    down = np.where(slopes > lower, gradient - np.where(slopes <= 0, l1, -l1), 0)
    assert ((lower <= slopes) & (slopes <= upper)).all()
    return max((np.maximum(up, down) / X.std(axis=0)).max(), abs(pulls.mean())) / y.std()


@pytest.mark.parametrize("seed", range(40))
def test_the_optimality_conditions_hold_on_awkward_columns(seed):
    rng = np.random.default_rng(seed)
    rows = [10, 14, 100, 100][seed % 4]
    X, y = problem(rows, features=15, condition=10 ** rng.uniform(0, 2), noise=rng.uniform(0, 1), seed=seed)
    X = (X + rng.choice([0, 1e3], 15)) * 10.0 ** rng.uniform(-3, 3, 15)
    if seed % 3 == 0:
        X[:, 3], X[:, 7] = X[:, 2], -X[:, 6]
    y = (y + rng.choice([0, 1e3])) * 10.0 ** rng.uniform(-6, 6)
    l1 = y.std() * 10 ** rng.uniform(-4, -1) * (X.std(axis=0) if seed % 2 else 1)
    bounds = (0, y.std() / X.std(axis=0) / 3) if seed % 5 == 0 else (-np.inf, np.inf)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gradfit.RankWarning)
        model = gradfit.fit(X, y, l1=l1, bounds=bounds)
    assert violation(model, X, y, l1, *bounds) < 1e-9


def test_only_a_tie_among_collinear_columns_is_called_not_unique():
    with pytest.warns(gradfit.RankWarning, match=r"may not be unique: X\[:, 0\] \(x1\), X\[:, 3\] \(x4\)$"):
        gradfit.fit(np.c_[X[:, :3], X[:, 0]], y + 5 * X[:, 0], l1=0.001)
    assert gradfit.fit(np.c_[X[:, :3], X[:, 0] / 2], y + 5 * X[:, 0], l1=0.001).coef[3] == 0


@pytest.mark.parametrize("kind", ["wide", "sparse", "device"])
def test_many_columns_go_through_a_working_set(kind):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((150, 600)) * (rng.random((150, 600)) < (0.04 if kind == "sparse" else 1))
    A[0] = 1
    target = A[:, -60:] @ rng.standard_normal(60) + 0.1 * rng.standard_normal(150)
    given = scipy.sparse.csr_array(A) if kind == "sparse" else A
    if kind == "device":
        with jax.enable_x64(True):
            given = jax.device_put(A, jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows")))
    model = gradfit.fit(given, target, l1=0.01 if kind == "sparse" else 0.1)
    assert model.converged
    assert violation(model, A, target, 0.01 if kind == "sparse" else 0.1) < 1e-10
    assert model.r_squared == pytest.approx(model.score(given, target))


def test_several_targets_and_other_sources_agree():
    targets, options = np.c_[y, 30 * y[::-1]], {"l1": 0.03, "bounds": (-1, None)}
    both = gradfit.fit([(X[:90], targets[:90]), (X[90:], targets[90:])], **options)
    for theta, target in zip(both.theta.T, targets.T, strict=True):
        assert_same_with_the_same_zeros(theta, Regressor(**options).fit(X, target).model_.theta)
    assert distance(gradfit.fit(X, y, dtype="float32", **options).theta, both.theta[:, 0]) < 1e-4


def log_cosh(residual):
    return jnp.logaddexp(residual, -residual)


def test_another_smooth_loss():
    spoilt = y + 50 * (np.arange(200) % 10 == 0)
    model = gradfit.fit(X, spoilt, l1=0.02, loss=log_cosh)
    assert violation(model, X, spoilt, 0.02, slope_of=np.tanh) < 1e-11
    assert (model.coef == 0).any()


def test_descend_has_the_derivatives_of_the_optimum():
    def theta(l1, l2, upper, X):
        return gradfit.descend(X, y, l1=l1, l2=l2, bounds=(None, upper), standardize=True).theta

    point = (0.03, np.full(12, 0.01), 0.5, X)
    moves = (1.0, np.linspace(0, 1, 12), 1.0, np.sin(7 * X))
    with jax.enable_x64(True):
        compiled = jax.jit(theta)
        found, slope = jax.jit(lambda: jax.jvp(theta, point, moves))()
        ahead, behind = (
            compiled(*(at + size * by for at, by in zip(point, moves, strict=True))) for size in (1e-6, -1e-6)
        )
        assert distance(slope, np.asarray(ahead - behind) / 2e-6) < 1e-7
    expected = gradfit.fit(X, y, l1=0.03, l2=0.01, bounds=(None, 0.5), standardize=True).theta
    assert_same_with_the_same_zeros(found, expected)
    assert (expected == 0.5).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": -1}, "l1 must be a number, at least 0"),
        ({"l1": "cv"}, "l1 must be a number"),
        ({"l2": [1, 2]}, "l2 holds 2 values, but there are 12 slopes"),
        ({"bounds": (1, 0)}, "crossed"),
        ({"bounds": (0, [1] * 11 + [-1])}, "crossed or NaN for slope 11"),
        ({"bounds": 0}, r"\(lower, upper\)"),
        ({"l1": 1, "method": "qr"}, "need proximal steps"),
        ({"bounds": (0, None), "batch_size": 8}, "need proximal steps"),
        ({"l1": 1, "precondition": "whiten"}, "whitening mixes"),
    ],
)
def test_a_bad_penalty_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gradfit.fit(X, y, **options)
