import jax.numpy as jnp
import numpy as np
import pytest
from support import problem, s, t, z

import gradfit

DATA = {
    "plain": problem(100, 2),
    "unlike scales": (np.c_[1e6 * t, 1e-6 * s], 1e-4 * np.sin(t)),
    "offsets": (np.c_[5000 + t, 5000 + s], 1e4 + t),
    "many rows": problem(5000, 2),
}


def right(theta, X, y):
    residual = theta[0] + X @ theta[1:] - y
    return np.append(residual.mean(), residual @ X / len(y))


MISTAKES = {
    "a sign": lambda theta, X, y: right(theta, X, y) * [1, 1, -1],
    "a lost intercept gradient": lambda theta, X, y: right(theta, X, y) * [0, 1, 1],
    "a lost intercept term": lambda theta, X, y: right(theta * [0, 1, 1], X, y),
    "m - 1 for m": lambda theta, X, y: right(theta, X, y) * len(y) / (len(y) - 1),
    "not a number": lambda theta, X, y: right(theta, X, y) * np.nan,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("data", DATA)
def test_right_gradients_pass_and_planted_mistakes_do_not(data, dtype):
    X, y = map(dtype, DATA[data])
    for seed in range(3):
        report = gradfit.verify(X, y, right, seed=seed)
        assert report.ok, report
        assert report.points.dtype == dtype
        assert [name for name, wrong in MISTAKES.items() if gradfit.verify(X, y, wrong, seed=seed).ok] == []


def test_float32_raises_no_false_alarm():
    report = gradfit.verify(np.float32(z), np.float32(100 + 2 * z), points=[0, 0])
    assert report.ok
    np.testing.assert_allclose(report.checks[0].expected, [[-100, -2]], rtol=1e-5)


def test_weights_and_a_penalty_are_checked_too():
    assert gradfit.verify(*DATA["plain"], weights=s, l2=0.3).ok
    assert not gradfit.verify(*DATA["plain"], right, l2=0.3).ok


def test_the_table_points_at_the_wrong_parameter():
    lines = str(gradfit.verify(*DATA["plain"], MISTAKES["a sign"])).splitlines()
    assert [line.split()[0] for line in lines if line.endswith("MISMATCH")] == ["x2"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gradient_of_the_users_own_cost(dtype):
    def cost(theta, X, y):
        return jnp.logaddexp(0, theta[0] + X @ theta[1:] - y).mean()

    def gradient(theta, X, y, shrink=1):
        share = shrink / (1 + np.exp(y - theta[0] - X @ theta[1:]))
        return np.append(share.mean(), share @ X / len(y))

    X, y = map(dtype, DATA["plain"])
    assert gradfit.verify(X, y, gradient, cost=cost).ok
    assert not gradfit.verify(X, y, lambda *arguments: gradient(*arguments, shrink=0.99), cost=cost).ok
    with pytest.raises(ValueError, match="JAX function"):
        gradfit.verify(X, y, gradient, cost=lambda theta, X, y: np.sum(np.exp(theta)))


def test_many_equal_rows_raise_no_false_alarm():
    assert gradfit.verify(np.arange(200_000) % 2 / 3, np.full(200_000, 0.1), l2=0.1).ok
    X, y = problem(20_000, 2)
    assert gradfit.verify(np.float32(X + 1e6), np.float32(y + 1e4)).ok
