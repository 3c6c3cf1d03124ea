import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from support import distance, exact_theta, lstsq_theta, no_compilation, problem

import gradfit
from gradfit import example

X, y = problem()
WEIGHTS = np.linspace(0, 2, 200)
DESCENTS = ["gd", "momentum", "nesterov", "cg", "adam", "lbfgs", "svrg"]


@pytest.mark.parametrize("method", [*DESCENTS, "normal", "qr"])
def test_every_method_reaches_the_exact_answer_in_any_units(method):
    scaled = (X + 3) * [1e-6, 1, 1e6]
    for options in ({}, {"l2": 1e-12}, {"intercept": False}):
        model = gradfit.fit(scaled, 1e-8 * y, weights=WEIGHTS, method=method, **options)
        assert (model.converged, model.method) == (True, method)
        np.testing.assert_allclose(model.theta, exact_theta(scaled, 1e-8 * y, WEIGHTS, **options), rtol=1e-8)


def test_momentum_and_conjugate_gradients_beat_plain_descent():
    X, y = problem(features=4, condition=50)
    steps = {method: gradfit.fit(X, y, method=method).steps for method in DESCENTS[:4]}
    assert steps["cg"] <= 6
    assert max(steps["momentum"], steps["nesterov"]) < steps["gd"] / 5


@pytest.mark.parametrize("tol", [1e-2, 1e-6])
def test_converged_means_within_tol_even_when_progress_is_slow(tol):
    X, y = problem(condition=50)
    model = gradfit.fit(X, y, method="gd", tol=tol)
    assert tol / 10 < distance(model.coef * X.std(axis=0), lstsq_theta(X, y)[1:] * X.std(axis=0)) <= tol


SCHEDULE = optax.cosine_decay_schedule(0.3, 20)


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({}, optax.adamw(0.1, weight_decay=0.3)),
        ({}, optax.lbfgs(memory_size=2)),
        ({"method": "adam", "learning_rate": 0.1}, optax.adam(0.1)),
        ({"method": "nesterov", "learning_rate": 0.1, "momentum": 0.8}, optax.sgd(0.1, 0.8, nesterov=True)),
        ({"learning_rate": SCHEDULE}, optax.sgd(SCHEDULE)),
    ],
    ids=["adamw", "lbfgs", "adam", "nesterov", "schedule"],
)
def test_the_iterates_are_those_of_a_plain_loop_over_optax(options, optimizer):
    model = gradfit.fit(X, y, theta0=[1, 1, 1, 1], tol=0, max_steps=8, history=True, **options or {"method": optimizer})

    @jax.jit
    def step(theta, state):
        value, grad = jax.value_and_grad(gradfit.cost)(theta, X, y)
        extras = {"value": value, "grad": grad, "value_fn": lambda theta: gradfit.cost(theta, X, y)}
        updates, state = optax.with_extra_args_support(optimizer).update(grad, state, theta, **extras)
        return theta + updates, state

    with jax.enable_x64(True):
        theta, state = jnp.ones(4), optimizer.init(jnp.ones(4))
        for kept in model.history.theta[1:]:
            theta, state = step(theta, state)
            np.testing.assert_allclose(kept, theta, rtol=1e-9)
    assert len(model.history.theta) == 9


def test_an_optax_optimizer_that_blows_up_raises():
    with pytest.raises(gradfit.DivergenceError, match=r"0\.06287"):
        gradfit.fit(example.X, example.Y, method=optax.sgd(0.07), tol=0, max_steps=200)


@pytest.mark.parametrize("method", ["momentum", "nesterov"])
def test_the_stable_rate_allows_for_momentum(method):
    with pytest.raises(gradfit.DivergenceError) as raised:
        gradfit.fit(example.X, example.Y, method=method, learning_rate=1.0)
    limit = raised.value.stable_rate
    statuses = [m.status for m in gradfit.sweep(example.X, example.Y, [0.99 * limit, 1.01 * limit], method=method)]
    assert statuses == ["converged", "diverged"]


def test_an_epoch_visits_every_row_once_in_a_seeded_order():
    rows, options = np.eye(10), {"learning_rate": 0.5, "batch_size": 4, "intercept": False, "tol": 0, "max_steps": 1}
    thetas = [gradfit.fit(rows, np.ones(10), seed=seed, **options).coef for seed in (0, 0, 1)]
    np.testing.assert_allclose(np.sort(thetas[0]), [0.5 / 4] * 8 + [0.5 / 2] * 2)
    assert thetas[0].tolist() == thetas[1].tolist() != thetas[2].tolist()


def test_plain_stochastic_descent_is_judged_on_the_full_gradient():
    with pytest.warns(gradfit.ConvergenceWarning):
        model = gradfit.fit(X, y, method="sgd", learning_rate=0.05, batch_size=1, max_steps=30)
    assert model.error / 3 < distance(model.coef, lstsq_theta(X, y)[1:]) < 3 * model.error


def log_cosh(residual):
    return jnp.logaddexp(residual, -residual)


@pytest.mark.parametrize(
    ("loss", "slope", "scale", "options"),
    [
        (gradfit.huber(1), lambda r: r.clip(-1, 1), 1, {}),
        (gradfit.huber(1), lambda r: r.clip(-1, 1), 1000, {}),
        (gradfit.huber(1), lambda r: r.clip(-1, 1), 1, {"method": "sgd"}),
        (log_cosh, np.tanh, 1, {"method": "momentum"}),
    ],
)
def test_another_loss_reaches_the_root_of_its_own_gradient(loss, slope, scale, options):
    target, design = scale * (y + 30 * (np.arange(200) % 20 == 0)), np.c_[np.ones(200), X]
    model = gradfit.fit(X, target, loss=loss, **options)
    root = scipy.optimize.root(lambda theta: design.T @ slope(design @ theta - target), model.theta, tol=1e-15)
    assert abs(root.fun).max() < 1e-9
    assert distance(model.theta, root.x) < 1e-9
    assert (
        distance(model.theta, scale * lstsq_theta(X, y))
        < 0.2
        < distance(lstsq_theta(X, target) / scale, lstsq_theta(X, y))
    )


def test_a_loss_with_no_curvature_never_claims_convergence():
    with pytest.warns(gradfit.ConvergenceWarning):
        assert not gradfit.fit(X, y, loss=jnp.abs).converged


@pytest.mark.parametrize("method", ["auto", "cg", "lbfgs"])
def test_several_targets_each_get_their_own_answer(method):
    targets = np.c_[y, 1e-9 * y[::-1], np.full(200, 4.0)]
    model = gradfit.fit(X, targets, method=method)
    assert model.theta.shape == model.stderr.shape == (4, 3)
    assert model.predict(X).shape == (200, 3)
    for theta, target in zip(model.theta.T, targets.T, strict=True):
        assert distance(theta, exact_theta(X, target)) < 1e-9


def test_the_size_of_an_outlier_does_not_move_a_huber_fit():
    mild, wild = (gradfit.fit(X, np.r_[size, y[1:]], loss="huber").theta for size in (1e3, 1e20))
    assert distance(wild, mild) < 1e-9
    assert distance(gradfit.descend(X, np.r_[1e8, y[1:]], loss="huber").theta, mild) < 1e-3


def test_adam_crosses_a_large_offset():
    assert distance(gradfit.fit(X, y + 1e5, method="adam").coef, lstsq_theta(X, y)[1:]) < 1e-9


def test_the_flat_part_of_a_start_does_not_flatter_the_error():
    flat = np.c_[X[:, :2], 1024 * X[:, 0]]
    with pytest.warns(gradfit.RankWarning):
        model = gradfit.fit(flat, y, method="momentum", theta0="random")
    slopes = np.append(model.coef[0] + 1024 * model.coef[2], model.coef[1])
    assert distance(np.append(model.intercept, slopes), lstsq_theta(X[:, :2], y)) < 1e-9


def test_a_similar_row_count_does_not_recompile_another_loss():
    gradfit.fit(X, y, loss=gradfit.huber(1))
    with no_compilation():
        model = gradfit.fit(X[:150], y[:150], loss=gradfit.huber(1), weights=WEIGHTS[:150])
    assert model.rows == 149
    assert distance(model.theta, exact_theta(X[:150], y[:150], WEIGHTS[:150])) < 1e-9  # no residual reaches 1
