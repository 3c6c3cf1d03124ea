"""Mini-batches, averaging and SVRG, against plain loops and scikit-learn."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from sklearn.linear_model import SGDRegressor
from support import distance, lstsq_theta, problem

import gradfit
from gradfit.data import streams
from gradfit.linalg.matrices import Borrowed, as_dense
from gradfit.methods.batches import Sampler

X, y = problem(rows=50)
WEIGHTS = np.linspace(0.5, 2, 50)
STEPS = {"learning_rate": 0.05, "tol": 0}


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(streams, "_MODERATE_VALUES", 0)
    monkeypatch.setattr(streams, "_WINDOW_VALUES", 0)  # which leaves eight rows for each column


def chunks(size, *arrays):
    return [tuple(values[at : at + size] for values in arrays or (X, y)) for at in range(0, len(y), size)]


def batches(sampling, size, seed):
    """The rows of each batch, without end."""
    sampler = Sampler(sampling, size, drops_rest=False)
    for epoch in itertools.count():
        order = sampler.order(jax.random.fold_in(jax.random.key(seed), epoch), sampler.extent(len(y)), len(y))
        places = np.arange(sampler.per_epoch(sampler.extent(len(y))) * size).reshape(-1, size)
        rows = np.asarray(order(jnp.asarray(places.clip(max=len(y) - 1), jnp.int32)))
        yield from rows if sampling == "replace" else (row[at < len(y)] for row, at in zip(rows, places, strict=True))


@pytest.mark.parametrize("sampling", ["shuffle", "replace", "ordered"])
def test_the_iterates_are_those_of_a_plain_optax_loop(sampling):
    optimizer, design = optax.adam(lambda count: 1 / (10 + count.astype(float))), np.c_[np.ones(50), X]
    options = {"method": optimizer, "batch_size": 8, "sampling": sampling, "seed": 3, "weights": WEIGHTS, "l2": 0.1}
    model = gradfit.fit(X, y, count="batches", max_steps=21, tol=0, history=True, **options)
    assert model.history.step.tolist() == list(range(22))
    with jax.enable_x64(True):
        theta, state = np.zeros(4), optimizer.init(np.zeros(4))
        for kept, cost, rows in zip(*[part[1:] for part in model.history[1:3]], batches(sampling, 8, 3), strict=False):
            residuals = WEIGHTS[rows] / WEIGHTS.mean() * (design[rows] @ theta - y[rows])
            updates, state = optimizer.update(residuals @ design[rows] / len(rows) + 0.1 * theta * [0, 1, 1, 1], state)
            theta = theta + np.asarray(updates)
            np.testing.assert_allclose(kept, theta, rtol=1e-9)
            np.testing.assert_allclose(cost, gradfit.cost(theta, X, y, WEIGHTS, l2=0.1), rtol=1e-9)
    np.testing.assert_allclose(gradfit.fit(X, y, max_steps=3, tol=0, **options).theta, theta, rtol=1e-9)


def test_each_sampling_draws_what_its_name_says():
    def epoch(sampling):
        return np.concatenate(list(itertools.islice(batches(sampling, 10, 0), 5)))

    assert epoch("ordered").tolist() == sorted(epoch("shuffle")) == list(range(50)) != epoch("shuffle").tolist()
    counts = np.bincount(np.concatenate(list(itertools.islice(batches("replace", 10, 0), 200))))
    assert len(set(epoch("replace"))) < 45
    assert 0.5 < counts.var() / counts.mean() < 2  # as Poisson counts have


@pytest.mark.parametrize("average", [False, True, 70])
def test_batches_of_one_in_order_are_scikit_learns(average):
    theirs = SGDRegressor(
        alpha=0, learning_rate="constant", eta0=0.05, max_iter=3, tol=None, shuffle=False, average=average
    ).fit(X, y)
    ours = gradfit.fit(X, y, batch_size=1, sampling="ordered", average=average, max_steps=3, **STEPS)
    np.testing.assert_allclose(ours.theta, np.append(theirs.intercept_, theirs.coef_), rtol=1e-10)
    assert ours.method == ("averaged sgd" if average else "sgd")


def test_an_average_of_full_steps_is_the_mean_of_their_path():
    path = gradfit.fit(X, y, max_steps=9, history=True, **STEPS).history.theta
    np.testing.assert_allclose(gradfit.fit(X, y, max_steps=9, average=4, **STEPS).theta, path[4:].mean(axis=0))


def test_a_thinned_history_holds_true_points_and_changes_no_step():
    options = {"batch_size": 1, "count": "batches", "max_steps": 400, **STEPS}
    whole, thin = (gradfit.fit(X, y, history=points, **options).history for points in (500, 20))
    assert len(thin.step) >= 18
    assert thin.step[[0, -1]].tolist() == [0, 400]
    np.testing.assert_allclose(thin.theta, whole.theta[thin.step], rtol=1e-12)
    np.testing.assert_allclose(gradfit.fit(X, y, **options).theta, whole.theta[-1], rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"method": "sgd"}, "svrg"),
        ({"method": "svrg", "learning_rate": 0.1, "count": "batches", "sampling": "replace"}, "svrg"),
        ({"method": "momentum", "batch_size": 7}, "momentum svrg"),
        ({"batch_size": 7}, "whitened svrg"),
    ],
)
def test_svrg_converges_and_is_labelled(options, name):
    model = gradfit.fit(X, y, history=True, **options)
    assert (model.method, model.converged) == (name, True)
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-9
    assert name in gradfit.plot.convergence([model, model]).axes[0].get_legend().get_texts()[0].get_text()


def test_sparse_rows_take_the_same_steps():
    holed = np.where(abs(X) > 0.4, X, 0)
    for options in ({"batch_size": 8, "weights": WEIGHTS, **STEPS}, {"method": "svrg", "tol": 0}):
        dense, sparse = (gradfit.fit(A, y, max_steps=3, **options) for A in (holed, scipy.sparse.csr_array(holed)))
        np.testing.assert_allclose(sparse.theta, dense.theta, rtol=1e-10)


def test_a_sparse_matrix_too_large_to_factor_takes_batches():
    wide = scipy.sparse.random_array((20_000, 400), density=0.02, rng=0).tocsr()
    target = wide @ np.sin(np.arange(400.0))
    model = gradfit.fit(wide, target, method="sgd", tol=1e-6)
    assert distance(model.coef, np.sin(np.arange(400.0))) < 1e-5


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(("count", "steps"), [("epochs", 3), ("batches", 30)])
def test_a_stream_in_order_takes_the_steps_of_its_arrays(count, steps):
    options = {"batch_size": 4, "sampling": "ordered", "count": count, "max_steps": steps, "history": True, **STEPS}
    for data, weights in ((chunks(7), None), (chunks(9, X, y, WEIGHTS), WEIGHTS)):
        arrays, stream = gradfit.fit(X, y, weights=weights, **options), gradfit.fit(data, **options)
        assert (stream.steps, stream.rows, stream.status) == (steps, 50, "max_steps")
        for ours, expected in zip(stream.history[:3], arrays.history[:3], strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-10)
        np.testing.assert_allclose([stream.cost, stream.error], [arrays.cost, arrays.error])


@pytest.mark.usefixtures("small_windows")
def test_a_shuffled_stream_ignores_its_chunks_and_takes_one_pass_by_default():
    first, second = (gradfit.fit(iter(chunks(size)), batch_size=4, count="batches", **STEPS) for size in (3, 50))
    assert first.theta.tolist() == second.theta.tolist()
    assert (first.steps, first.rows, first.status) == (13, 50, "max_steps")


def test_an_endless_stream_is_read_only_as_far_as_the_steps_go():
    data, read = gradfit.synthetic(100_000, 3), itertools.count()
    endless = (data.draw(100_000, seed=seed).arrays() for seed in read)
    model = gradfit.fit(endless, batch_size=4, count="batches", average=100, max_steps=20_000, **STEPS)
    assert next(read) < 10
    assert data.excess_risk(model.theta) < 2e-4


@pytest.mark.usefixtures("small_windows")
def test_a_file_whose_levels_come_late_streams(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": X[:, 0], "g": ["b"] * 45 + ["a"] * 5, "y": y})
    frame.to_csv(tmp_path / "late.csv", index=False)
    options = {"batch_size": 4, "sampling": "ordered", "max_steps": 2, **STEPS}
    expected = gradfit.fit(np.c_[frame.x, frame.g == "b"], y, **options).theta
    np.testing.assert_allclose(gradfit.fit(tmp_path / "late.csv", target="y", **options).theta, expected)


@pytest.mark.usefixtures("small_windows")
def test_a_stream_that_blows_up_raises():
    with pytest.raises(gradfit.DivergenceError, match="With these batches"):
        gradfit.fit(iter(chunks(10)), batch_size=1, learning_rate=50.0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, y), {"count": "batches"}, "only to mini-batches"),
        ((X, y), {"batch_size": 2, "sampling": "random"}, "sampling must be one of"),
        ((X, y), {"average": 0.5}, "whole number"),
        ((X, y), {"average": True, "method": "cg"}, "leave out average"),
        ((iter(chunks(9)),), {"batch_size": 2, "max_steps": 2, **STEPS}, "read only once"),
        ((iter(chunks(9)),), {"batch_size": 2, "precondition": "scale", **STEPS}, "read only once"),
        ((iter([]),), {"batch_size": 2, **STEPS}, "no rows"),
        ((X, y), {"method": optax.lookahead(optax.sgd(0.1), 5, 0.5)}, "needs more than gradfit gives"),
    ],
)
def test_what_cannot_work_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        gradfit.fit(*data, **options)


@pytest.mark.parametrize(
    "optimizer",
    [optax.contrib.sophia(0.05), optax.contrib.sam(optax.sgd(0.3), optax.sgd(0.01), opaque_mode=True)],
    ids=["sophia", "sam"],
)
def test_an_optimizer_that_needs_functions_gets_them(optimizer):
    assert distance(gradfit.fit(X, y, method=optimizer, tol=0, max_steps=2_000).theta, lstsq_theta(X, y)) < 0.02


def test_nesterovs_history_holds_the_point_ahead():
    path = gradfit.fit(X, y, method="nesterov", momentum=0.8, max_steps=5, history=True, **STEPS).history.theta
    design, theta, velocity = np.c_[np.ones(50), X], np.zeros(4), np.zeros(4)
    for kept in path:
        ahead = theta + 0.8 * velocity
        np.testing.assert_allclose(kept, ahead, rtol=1e-10)
        velocity = 0.8 * velocity - 0.05 * (design @ ahead - y) @ design / 50
        theta = theta + velocity


@pytest.mark.parametrize("features", [1, 3, 20])
def test_rows_are_borrowed_from_any_place_in_memory(features):
    memory = np.arange(100.0 * features + 8)
    for start in range(8):
        matrix = memory[start : start + 100 * features].reshape(100, features)
        with jax.enable_x64(True):
            assert (np.asarray(jax.jit(as_dense)(Borrowed.of(matrix))) == matrix).all()
