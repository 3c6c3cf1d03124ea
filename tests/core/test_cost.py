from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import problem, z

import gradfit
from gradfit import example
from gradfit.data.residuals import gradient_sums, residuals
from gradfit.linalg.doubled import Doubled, Sliced
from gradfit.methods.batches import Sampler, permutation


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


def test_the_example_has_the_textbook_cost_at_its_optimum():
    assert gradfit.cost([-0.16, 1.07], example.X, example.Y) == pytest.approx(0.43775, rel=1e-14)


def test_autodiff_gives_the_textbook_gradient():
    (X, y), theta = problem(), np.array([0.5, -1, 2, 3])
    residual = theta[0] + X @ theta[1:] - y
    expected = [residual.mean(), *(np.mean(residual * column) for column in X.T)]
    np.testing.assert_allclose(jax.grad(gradfit.cost)(theta, X, y), expected, rtol=1e-13)


def test_autodiff_agrees_with_the_hand_derived_formulas_under_weights_and_a_penalty():
    (X, y), theta, weights = problem(), np.array([0.5, -1, 2, 3]), np.linspace(0, 2, 200)[:, None]
    first, rest = gradient_sums(residuals(theta[:, None], X, y[:, None]), X, weights)
    expected = np.append(first, rest) / weights.sum() + 0.3 * np.append(0, theta[1:])
    np.testing.assert_allclose(jax.grad(gradfit.cost)(theta, X, y, weights, 0.3), expected, rtol=1e-13)
    hessian = jax.hessian(gradfit.cost)(theta, X, y, weights, 0.3)
    design = np.c_[np.ones(200), X]
    expected = design.T @ (weights * design) / weights.sum() + np.diag([0, 0.3, 0.3, 0.3])
    np.testing.assert_allclose(hessian, expected, rtol=1e-12)


def test_a_column_shaped_y_does_not_broadcast():
    assert gradfit.cost([1, 2], z, (1 + 2 * z)[:, None]) < 1e-30
    np.testing.assert_allclose(gradfit.descend(z, (1 + 2 * z)[:, None]).theta, [1, 2], rtol=1e-14, strict=False)


def test_large_integers_do_not_wrap_in_32_bit_mode():
    with jax.enable_x64(False):
        np.testing.assert_allclose(gradfit.hypothesis([1, 2e-8], np.arange(100) * 10**8)[-1], 199, rtol=1e-6)


def test_a_theta_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="an intercept and a slope per column"):
        gradfit.cost([1.0, 2.0], np.ones((5, 2)), np.ones(5))


@pytest.mark.parametrize(
    "function",
    [
        lambda X, y: jax.grad(gradfit.cost)(jnp.ones(4), X, y),
        lambda X, y: jax.grad(lambda l2: gradfit.descend(X, y, l2=l2).theta.sum())(0.1),
        lambda X, y: gradfit.descend(X, y, method="cg").theta,
    ],
)
def test_every_float32_product_asks_for_full_precision(function):
    text = str(jax.make_jaxpr(function)(*(np.float32(values) for values in problem())))
    assert 0 < text.count("dot_general[") == text.count("precision=(Precision.HIGHEST, Precision.HIGHEST)")


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["numpy", "xla"])
def test_doubled_products_keep_nine_more_digits(transform):
    rng = np.random.default_rng(0)
    X, v, w = rng.standard_normal((50, 4)) * [1, 1e8, 1e-8, 3], rng.standard_normal((4, 1)), rng.random((50, 1))

    def product(X, v, w):
        return Sliced.of(X).T.dot(Sliced.of(X).dot(Doubled(v, 0 * v)) * w)

    result, rational = transform(product)(X, v, w), np.vectorize(Fraction, otypes=[object])
    exact = rational(X).T @ (rational(X) @ rational(v) * rational(w))
    error = abs(rational(np.asarray(result.high)) + rational(np.asarray(result.low)) - exact)
    assert (error < 1e-25 * (abs(X).T @ (abs(X) @ abs(v) * w))).all()


@pytest.mark.parametrize("count", [1, 2, 10, 16, 1001])
def test_a_shuffle_is_a_permutation(count):
    extent = Sampler("shuffle", 1, drops_rest=False).extent(count)
    orders = np.asarray(
        jax.vmap(lambda seed: permutation(jax.random.key(seed), extent, count + 50)(jnp.arange(count)))(jnp.arange(50))
    )
    assert (np.sort(orders) == np.arange(count)).all()
    if count > 1000:
        assert abs(np.corrcoef(orders[0], np.arange(count))[0, 1]) < 0.15
        assert abs(np.corrcoef(orders[0, 1:], orders[0, :-1])[0, 1]) < 0.15
