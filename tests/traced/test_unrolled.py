import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import problem

import gradfit

X, y = problem(rows=24)
POINT = (0.2, 0.7, np.linspace(0, 1, 4), X, y)
UNROLLED = {"derivative": "unrolled", "tol": 0}


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64(True):
        yield


def by_hand(rate, momentum, theta0, X, y, size=24, steps=11):
    """The whole path of heavy-ball steps on batches in order."""

    def step(carry, at):
        theta, velocity = carry
        rows = jnp.c_[jnp.ones(24), X].reshape(-1, size, 4)[at], jnp.asarray(y).reshape(-1, size)[at]
        velocity = momentum * velocity + (rows[0] @ theta - rows[1]) @ rows[0] / size
        return (theta - rate * velocity, velocity), theta - rate * velocity

    return jax.lax.scan(step, (theta0, jnp.zeros(4)), jnp.arange(steps) % (24 // size))[1]


def ours(rate, momentum, theta0, X, y, **options):
    options = {"max_steps": 11, **UNROLLED, **options}
    return gradfit.descend(X, y, method="momentum", learning_rate=rate, momentum=momentum, theta0=theta0, **options)


def assert_same(found, expected):
    for mine, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
def test_the_derivatives_are_those_of_a_scan(mode):
    expected = mode(lambda *point: by_hand(*point)[-1], range(5))(*POINT)
    assert_same(jax.jit(mode(lambda *point: ours(*point).theta, range(5)))(*POINT), expected)


@pytest.mark.parametrize(("count", "steps"), [("batches", 11), ("epochs", 2)])
def test_so_are_those_of_batches(count, steps):
    options = {"batch_size": 8, "sampling": "ordered", "count": count, "max_steps": steps}
    expected = jax.grad(lambda *point: by_hand(*point, 8, 11 if count == "batches" else 6)[-1].sum(), range(5))(*POINT)
    assert_same(jax.grad(lambda *point: ours(*point, **options).theta.sum(), range(5))(*POINT), expected)


def test_the_history_has_derivatives_under_vmap():
    def mine(rate):
        history = ours(rate, *POINT[1:], history=16, validation=(X[:9], y[:9])).history
        return history.cost[1:12].sum() + history.validation[11]

    def theirs(rate):
        path = by_hand(rate, *POINT[1:])
        return jax.vmap(gradfit.cost, (0, None, None))(path, X, y).sum() + gradfit.cost(path[-1], X[:9], y[:9])

    rates = jnp.array([0.1, 0.3])
    assert_same(*(jax.vmap(jax.value_and_grad(function))(rates) for function in (mine, theirs)))


def test_a_rate_inside_an_optimizer_has_a_derivative_up_to_the_step_that_converged():
    def mine(rate, tol):
        result = gradfit.descend(X, y, method=optax.sgd(rate), derivative="unrolled", max_steps=500, tol=tol)
        return result.theta.sum(), result.steps

    slope, steps = jax.grad(mine, has_aux=True)(0.5, 0.01)
    assert 10 < steps < 500
    assert_same(slope, jax.grad(lambda rate: by_hand(rate, 0, jnp.zeros(4), X, y, steps=int(steps))[-1].sum())(0.5))


def test_memory_grows_as_the_root_of_the_steps():
    def scratch(steps):
        slope = jax.grad(lambda rate: ours(rate, *POINT[1:], max_steps=steps).cost)
        return jax.jit(slope).lower(0.1).compile().memory_analysis().temp_size_in_bytes

    assert scratch(1_000_000) < 12 * scratch(10_000)


def test_steps_that_depend_on_the_factor_have_no_derivative_in_the_data():
    def total(rate, y):
        return gradfit.descend(X, y, learning_rate=rate, precondition="scale", max_steps=3, **UNROLLED).theta.sum()

    assert np.isnan(jax.grad(total, 1)(0.1, y)).all()
    np.testing.assert_allclose(jax.grad(total)(0.1, y), (total(0.1001, y) - total(0.0999, y)) / 0.0002, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"learning_rate": 0.1}, "needs max_steps"), ({"method": "lbfgs", "max_steps": 3}, "can't be unrolled")],
)
def test_what_cannot_be_unrolled_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gradfit.descend(X, y, derivative="unrolled", **options)
