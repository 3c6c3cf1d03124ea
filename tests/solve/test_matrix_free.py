import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import scipy.sparse
from support import distance, lstsq_theta, no_compilation, problem

import gradfit
from gradfit import routes
from gradfit.core.cost import costs
from gradfit.core.penalty import Penalty
from gradfit.data.rows import as_rows
from gradfit.solve import matrix_free
from gradfit.solve.on_rows import HostProducts, problem_of_rows

ROWS, COLUMNS = 3000, 60


@pytest.fixture(autouse=True)
def _small_counts_as_wide(monkeypatch):
    monkeypatch.setattr(routes, "WIDE_COLUMNS", 50)
    monkeypatch.setattr(routes, "COLUMNS_PER_STEP", 1.5)
    monkeypatch.setattr(routes, "SPARSE_FACTOR_WORK", 0)


@pytest.fixture
def no_factor(monkeypatch):
    monkeypatch.setattr(routes, "MAX_FALLBACK_COLUMNS", 10)


def sparse_problem(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((ROWS, COLUMNS)) * (rng.random((ROWS, COLUMNS)) < np.geomspace(0.5, 0.005, COLUMNS))
    return X, 1 + X @ rng.standard_normal(COLUMNS) + rng.standard_normal(ROWS)


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, np.float32])
def test_wide_independent_columns_need_no_factor(layout):
    X, y = problem(ROWS, COLUMNS, condition=1)
    X = layout(X * np.geomspace(1, 1e3, COLUMNS) + 5)
    model = gradfit.fit(X, y)
    assert (model.method, model.converged) == ("scaled cg", True)
    assert distance(model.theta, lstsq_theta(np.float64(X), y)) < 1e-9
    direct = gradfit.fit(X, y, method="qr")
    np.testing.assert_allclose([*model.stderr, model.r_squared], [*direct.stderr, direct.r_squared], rtol=1e-9)


def test_slow_progress_changes_the_route():
    X, y = problem(ROWS, COLUMNS, condition=1e3)
    model = gradfit.fit(X, y)
    assert model.method == "whitened gd"
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-10


def test_a_nearly_flat_direction_cannot_hide_in_a_small_gradient():
    X, _ = problem(ROWS, COLUMNS, condition=1)
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    theta = np.arange(COLUMNS + 1.0)
    assert distance(gradfit.fit(X, X @ theta[1:]).theta, theta) < 1e-9


@pytest.mark.parametrize("options", [{}, {"l2": 0.01}, {"weights": np.linspace(0, 1, ROWS)}, {"method": "momentum"}])
def test_a_sparse_fit_matches_the_dense_answer(no_factor, options):
    X, y = sparse_problem()
    X[:, 0] += 1e3
    model = gradfit.fit(scipy.sparse.csc_array(X), y, **options)
    assert model.converged
    assert distance(model.theta, lstsq_theta(X, y, options.get("weights"), options.get("l2", 0))) < 1e-9
    np.testing.assert_allclose(model.predict(scipy.sparse.csr_matrix(X)), model.predict(X), atol=1e-10)


def test_sparse_with_another_loss_and_with_several_targets(no_factor):
    X, y = sparse_problem()
    for target, options in ((y, {"loss": "huber"}), (np.c_[y, 1e6 * y[::-1]], {})):
        sparse, dense = (gradfit.fit(matrix, target, **options) for matrix in (scipy.sparse.csr_array(X), X))
        np.testing.assert_allclose(sparse.theta, dense.theta, rtol=1e-6)


def test_sparse_flat_directions_get_the_least_norm_and_are_named(no_factor):
    X, y = sparse_problem()
    X[:, 7], X[:, 9] = 0, 3 * X[:, 8]
    with pytest.warns(gradfit.RankWarning, match=r": X\[:, 7\] \(x8\), X\[:, 8\] \(x9\), X\[:, 9\] \(x10\)$"):
        model = gradfit.fit(scipy.sparse.csr_array(X), y, theta0="random")
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-9


def test_duplicate_entries_are_summed_without_touching_the_matrix():
    X = scipy.sparse.csr_array(([1.0, 1.0, 3.0, 5.0], [0, 0, 0, 0], [0, 2, 3, 4]), shape=(3, 1))
    np.testing.assert_allclose(gradfit.fit(X, [5, 7, 11]).theta, [1, 2])
    assert X.nnz == 4


def test_a_non_finite_entry_is_located():
    X, y = sparse_problem()
    X[17, 4] = np.nan
    with pytest.raises(ValueError, match="row 17, column 4"):
        gradfit.fit(scipy.sparse.csr_array(X), y)


def test_a_huge_sparse_matrix_is_never_made_dense():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((100_000, 12_000), density=5e-4, format="csr", rng=rng)
    theta = rng.standard_normal(12_001)
    tracemalloc.start()
    model = gradfit.fit(X, theta[0] + X @ theta[1:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert distance(model.theta, theta) < 1e-9
    assert peak < 60e6
    assert "more than 10,000 columns" in str(model.summary())


def test_a_few_rows_fewer_do_not_recompile(no_factor):
    X, y = sparse_problem()
    gradfit.fit(scipy.sparse.csr_array(X), y)
    with no_compilation():
        model = gradfit.fit(scipy.sparse.csr_array(X[:-7]), y[:-7])
    assert distance(model.theta, lstsq_theta(X[:-7], y[:-7])) < 1e-9


def test_new_matrices_in_several_threads_share_one_compilation(no_factor):
    problems = [sparse_problem(seed) for seed in range(4)]
    gradfit.fit(scipy.sparse.csr_array(problems[0][0]), problems[0][1])
    with no_compilation(), ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda pair: gradfit.fit(scipy.sparse.csr_array(pair[0]), pair[1]), problems))
    for model, (X, y) in zip(models, problems, strict=True):
        assert distance(model.theta, lstsq_theta(X, y)) < 1e-9


@pytest.mark.parametrize("intercept", [True, False])
def test_the_fused_hessian_product_is_the_one_that_autodiff_gives(intercept):
    X, y = sparse_problem()
    rows = as_rows(scipy.sparse.csr_array(X), y, np.linspace(0, 1, ROWS), None)
    direction, host = np.random.default_rng(0).standard_normal((COLUMNS + 1, 1)), HostProducts(rows)
    with jax.enable_x64(True):
        posed = problem_of_rows(rows, Penalty(0.3), intercept, np.float64, host.matrix)
        automatic = jax.jvp(jax.grad(lambda theta: costs(theta, posed).sum()), (0 * direction,), (direction,))[1]
        np.testing.assert_allclose(
            host.matrix.hessian_product(posed, jax.numpy.array(direction)), automatic, atol=1e-14
        )


def test_nearly_collinear_sparse_columns_are_not_taken_for_collinear():
    X, y = sparse_problem()
    X[:, 1] = X[:, 0] + 1e-8 * X[:, 1]
    assert distance(gradfit.fit(scipy.sparse.csr_array(X), y).theta, gradfit.fit(X, y).theta) < 1e-9


@pytest.mark.parametrize(("condition", "least", "most"), [(1, 1, 1.3), (100, 3, 100)])
def test_a_few_rows_tell_correlated_columns_from_independent_ones(condition, least, most):
    X, _ = gradfit.synthetic(1_000, 600, condition=condition).arrays()
    assert least <= matrix_free._apparent_condition(X * np.geomspace(1, 1e6, 600) + 50) <= most
