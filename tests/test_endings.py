"""A run says truly how and where it ended, and its advice applies to the call."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from support import distance, lstsq_theta, problem, t

import gradfit

X, y = problem()
LINE = (np.arange(20.0), 100 + 5 * np.arange(20.0))


def tukey(residual):
    return 1 - (1 - jnp.minimum((residual / 4.685) ** 2, 1)) ** 3


def welsch(residual):
    return 1 - jnp.exp(-(residual**2) / 2)


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({"method": (adam := optax.adam(0.01))}, adam),
        ({"learning_rate": 0.05, "theta0": np.ones(101)}, optax.sgd(0.05)),
    ],
    ids=["adam", "gd"],
)
def test_an_optimizer_returns_its_last_iterate(options, optimizer):
    rng = np.random.default_rng(0)
    wide, target = rng.standard_normal((40, 100)), rng.standard_normal(40)
    with pytest.warns(gradfit.RankWarning, match="not unique"):
        model = gradfit.fit(wide, target, tol=1e-6, **options)

    def step(_, carry):
        updates, state = optimizer.update(jax.grad(gradfit.cost)(carry[0], wide, target), carry[1])
        return carry[0] + updates, state

    with jax.enable_x64(True):
        start = jnp.array(options.get("theta0", np.zeros(101)))
        last = np.asarray(jax.lax.fori_loop(0, model.steps, step, (start, optimizer.init(start)))[0])
        pure = gradfit.descend(wide, target, tol=1e-6, **options)
    assert model.converged
    assert max(distance(model.theta, last), distance(pure.theta, last)) < 1e-6
    assert distance(last, lstsq_theta(wide, target)) > 0.3


@pytest.mark.parametrize("loss", [tukey, welsch])
@pytest.mark.parametrize("outlier", [0, 1e3, 1e12])
def test_a_bounded_loss_finds_the_line(loss, outlier):
    x, target = LINE[0], LINE[1] + outlier * (LINE[0] == 3)
    model = gradfit.fit(x, target, loss=loss)
    assert model.converged
    np.testing.assert_allclose(model.theta, [100, 5], rtol=1e-9)


def test_descend_finds_it_too():
    result = gradfit.descend(*LINE, loss=tukey)
    assert result.converged
    np.testing.assert_allclose(result.theta, [100, 5], rtol=1e-4)


@pytest.mark.parametrize("options", [{"theta0": [0, 0]}, {"theta0": [100, 0]}, {"learning_rate": 0.1}])
def test_a_flat_start_is_never_success(options):
    with pytest.warns(gradfit.ConvergenceWarning, match="no upward curve.*theta0"):
        assert gradfit.fit(*LINE, loss=tukey, **options).status == "stalled"


def test_a_maximum_is_never_success():
    with pytest.warns(gradfit.ConvergenceWarning, match="no upward curve"):
        gradfit.fit(np.repeat(LINE[0], 2)[:20], np.tile([-1.5, 1.5], 10), loss=welsch, theta0=[0, 0])


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 8, "method": "momentum", "momentum": 0.9}])
def test_mini_batches_that_blow_up_raise_with_a_rate_that_holds_for_them(options):
    data = gradfit.synthetic(500, 8, condition=3, seed=1).arrays()
    with pytest.raises(gradfit.DivergenceError, match="these batches") as raised:
        gradfit.fit(*data, learning_rate=0.6, max_steps=5, **options)
    limit = raised.value.stable_rate
    safe, wild = result = gradfit.sweep(*data, [0.9 * limit, 2 * limit], max_steps=20, **options)
    assert (safe.status, wild.status, result.stable_rate) == ("max_steps", "diverged", pytest.approx(limit))
    assert f"stable below rate {limit:.4g}" in gradfit.plot.sweep(result).axes[0].get_title("right")


def test_a_short_run_of_an_optax_optimizer_that_blows_up_is_not_out_of_steps():
    with pytest.raises(gradfit.DivergenceError, match=r"if it has a rate, lower that$"):
        gradfit.fit(X, y, method=optax.sgd(50.0), max_steps=5)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": optax.linear_schedule(0, 0.5, 10)},
        {"method": optax.sgd(optax.linear_schedule(1e-12, 0.5, 10))},
    ],
)
def test_a_warm_up_is_not_the_end(options):
    model = gradfit.fit(X, y, stop="cost_change", **options)
    assert model.status == "cost_change"
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-3


@pytest.mark.parametrize("limit", [1, 2])
def test_the_finish_keeps_to_the_step_limit(limit):
    model = gradfit.fit(X, y, max_steps=limit)
    assert (model.steps, model.converged) == (limit, True)


def test_one_wild_row_does_not_make_sparse_columns_look_collinear():
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((16_000, 400)) * (rng.random((16_000, 400)) < 0.02)
    target = dense @ rng.standard_normal(400) + rng.standard_normal(16_000)
    dense[5, :2] = 1e12
    model, expected = gradfit.fit(scipy.sparse.csr_array(dense), target), gradfit.fit(dense, target)
    assert model.converged
    assert distance(model.theta, expected.theta) < 1e-9


def test_a_derivative_that_is_nan_is_named():
    with pytest.raises(gradfit.DivergenceError, match="derivative of the loss is not finite") as raised:
        gradfit.fit(t, t, loss=lambda residual: jnp.sqrt(residual**2), theta0=[0, 0])
    assert "learning_rate" not in str(raised.value)


@pytest.mark.parametrize(
    ("data", "options", "advice"),
    [
        ((X, y), {"max_steps": 0}, "; raise max_steps$"),
        ((X, y), {"learning_rate": 0.1, "max_steps": 1}, "raise max_steps, or leave out learning_rate$"),
        ((X, y), {"learning_rate": 0.1, "batch_size": 5, "max_steps": 2}, "decaying schedule"),
        ((X, y), {"method": "qr", "tol": 1e-20}, "leave out method, since"),
        ((X, y), {"tol": 1e-20}, "; raise tol$"),
        (problem(condition=1e6), {"l2": 1e-15, "tol": 1e-20}, "collinear columns, or raise l2$"),
        ((t, 1e18 * np.sin(t)), {"loss": gradfit.huber(1)}, "within the threshold; raise it"),
        ((X, y), {"loss": "absolute", "method": "gd"}, "leave out method$"),
    ],
)
def test_advice_applies_to_the_call(data, options, advice):
    with pytest.warns(gradfit.ConvergenceWarning, match=advice):
        gradfit.fit(*data, **options)


@pytest.mark.parametrize("function", [gradfit.descend, gradfit.compress, gradfit.verify])
def test_a_misspelt_option_lists_the_real_ones(function):
    with pytest.raises(TypeError, match=r"unknown option 'weight'; the options are .*weights"):
        function(X, y, weight=1)


def test_a_jax_key_is_a_seed():
    def draws(seed):
        options = {"theta0": "random", "seed": seed, "tol": 0, "max_steps": 1, "learning_rate": 0.1, "batch_size": 50}
        made = gradfit.synthetic(5, 2, seed=seed).arrays()[1]
        return [*gradfit.fit(X, y, **options).theta, *made, *gradfit.verify(X, y, seed=seed).points[1]]

    assert draws(3) == draws(jax.random.key(3)) == draws(jax.random.PRNGKey(3))
    assert set(draws(3)).isdisjoint(draws(jax.random.split(jax.random.key(3))[0]))
    keys = jax.random.split(jax.random.key(0))
    starts = jax.vmap(lambda key: gradfit.descend(X, y, theta0="random", seed=key, max_steps=0).theta)(keys)
    assert (starts[0] != starts[1]).all()


@pytest.mark.parametrize("function", [gradfit.descend, jax.jit(gradfit.descend)], ids=["plain", "jit"])
def test_a_column_that_float32_cannot_factor_is_not_dropped_in_silence(function):
    rng = np.random.default_rng(0)
    whole, step = rng.integers(0, 10**6, 60), rng.integers(0, 3, 60)
    assert function(np.float32(np.c_[whole, whole + step]), np.float32(step)).status == "stalled"
    assert function(np.float32(np.c_[whole, 2 * whole]), np.float32(step)).converged


@pytest.mark.parametrize("weights", [None, 1.0 * (np.arange(1000) % 5 != 1)], ids=["outliers", "a fold left out"])
def test_a_pattern_in_the_rows_does_not_mislead_the_start(weights):
    x = np.sin(np.arange(1000.0))
    target = 100 + 5 * x + 500 * (np.arange(1000) % 5 == 0)
    np.testing.assert_allclose(gradfit.fit(x, target, weights=weights, loss=welsch).theta, [100, 5], rtol=1e-9)


def test_slopes_that_overflow_are_never_success():
    assert gradfit.descend(X * 1e-25, y * 1e15).status == "diverged"
    for options in ({}, {"method": "qr"}):
        with pytest.raises(gradfit.DivergenceError, match="too large for float64; rescale"):
            gradfit.fit(X * 1e-170, y * 1e150, **options)
        with pytest.raises(gradfit.DivergenceError, match="too large for float32; rescale"):
            gradfit.fit(X * 1e-25, y * 1e15, dtype="float32", **options)
