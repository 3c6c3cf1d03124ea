import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import distance, lstsq_theta, problem, s, t

import gradfit
from gradfit import example

X, y = problem()


@pytest.fixture(params=[False, True], ids=["32-bit", "64-bit"])
def tolerance(request):
    with jax.enable_x64(request.param):
        yield 1e-9 if request.param else 1e-3


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def ridge_derivative(l2):
    centred = X - X.mean(axis=0)
    slopes = -np.linalg.solve(centred.T @ centred / len(X) + l2 * np.eye(3), lstsq_theta(X, y, l2=l2)[1:])
    return np.append(-X.mean(axis=0) @ slopes, slopes)


def test_it_follows_the_dtype_and_finds_the_optimum(tolerance):
    result = jax.jit(gradfit.descend)(X, y)
    assert result.theta.dtype == jnp.asarray(X).dtype
    assert result.status == "converged"
    assert distance(result.theta, lstsq_theta(X, y)) < tolerance / 100


def test_it_runs_the_recipe(tolerance):
    result = gradfit.descend(example.X, example.Y, **example.RECIPE)
    assert (int(result.steps), str(result.status)) == (359, "cost_change")


def test_the_derivative_in_l2_is_the_closed_form_under_any_order_of_transformations(tolerance):
    def theta(l2):
        return gradfit.descend(X, y, l2=l2).theta

    penalties = jnp.array([0.1, 2.0])
    expected = np.stack([ridge_derivative(0.1), ridge_derivative(2.0)])
    assert distance(jax.jit(jax.vmap(jax.jacrev(theta)))(penalties), expected) < tolerance
    assert distance(jax.jvp(jax.vmap(jax.jit(theta)), (penalties,), (jnp.ones(2),))[1], expected) < tolerance
    assert distance(jax.grad(lambda l2: jax.vmap(theta)(l2)[:, 1].sum())(penalties), expected[:, 1]) < tolerance


def test_the_derivative_is_right_after_a_warm_start(x64):
    def theta(l2):
        result = gradfit.descend(X, y, l2=l2, method="gd", theta0=lstsq_theta(X, y, l2=0.1))
        return result.theta, result.steps

    derivative, steps = jax.jacfwd(theta, has_aux=True)(0.1)
    assert steps == 0
    assert distance(derivative, ridge_derivative(0.1)) < 1e-9


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_derivatives_in_the_data_match_finite_differences(x64, loss):
    rng = np.random.default_rng(1)
    data = (X, 10 * y, 1 + rng.random(len(y)))
    direction = tuple(rng.standard_normal(values.shape) for values in data)

    @jax.jit
    @jax.value_and_grad
    def summary(data):
        result = gradfit.descend(*data[:2], weights=data[2], loss=loss, tol=1e-12)
        return result.theta @ jnp.arange(1.0, 5) + result.cost

    ahead, behind = (summary(tuple(v + h * d for v, d in zip(data, direction, strict=True)))[0] for h in (1e-6, -1e-6))
    gradients = map(np.asarray, summary(data)[1])
    derivative = sum((gradient * d).sum() for gradient, d in zip(gradients, direction, strict=True))
    assert float(derivative) == pytest.approx(float(ahead - behind) / 2e-6, rel=1e-4)


def test_the_derivative_survives_repeated_singular_values(tolerance):
    def slopes(c):
        return gradfit.descend(c * jnp.eye(3)[:, :2], [1, 2, 3], intercept=False).theta.sum()

    assert jax.grad(slopes)(1.0) == pytest.approx(-3, rel=tolerance)


def test_a_run_that_did_not_converge_has_no_derivative(x64):
    def slope(l2, steps):
        return gradfit.descend(X, y, l2=l2, learning_rate=0.5, max_steps=steps).theta[1]

    steps = jnp.array([3, 5000])
    for derivative in (jax.grad(slope), jax.jacfwd(slope)):
        early, late = jax.vmap(derivative, (None, 0))(0.1, steps)
        assert np.isnan(early)
        assert late == pytest.approx(ridge_derivative(0.1)[1], rel=1e-8)


def test_one_bad_member_of_a_batch_spoils_no_other(x64):
    rates = jnp.array([0.06, 0.064])
    result = jax.vmap(lambda rate: gradfit.descend(example.X, example.Y, learning_rate=rate))(rates)
    assert (result.status == "diverged").tolist() == [False, True]
    np.testing.assert_allclose(result.theta[0], [-0.16, 1.07], rtol=1e-8)


def test_bad_values_are_never_success(x64):
    assert gradfit.descend(X, np.where(np.arange(200) == 5, np.nan, y)).status == "diverged"
    assert gradfit.descend(X, y, weights=np.where(np.arange(200) == 5, -1e-3, 1)).status == "diverged"


def test_it_is_accurate_on_offset_collinear_and_ill_conditioned_columns(x64):
    hard, target = problem(100, 2, condition=1e7, noise=0)
    cases = [(np.c_[5000 + t, 5000 + s], [1, 2, -3]), (np.c_[t / 10, t / 10 + 0.3], [-0.5, 5, 5])]
    for columns, theta in [*cases, (hard, lstsq_theta(hard, target))]:
        result = gradfit.descend(columns, theta[0] + columns @ np.array(theta[1:]), tol=1e-7)
        assert result.converged
        assert distance(result.theta, theta) < 1e-7


def test_it_admits_what_float32_cannot_resolve():
    hard, target = (np.float32(values) for values in problem(condition=3e3, noise=1))
    result = gradfit.descend(hard, target)
    assert not result.converged
    assert distance(result.theta, lstsq_theta(np.float64(hard), np.float64(target))) < 3 * result.error


def test_several_targets_and_a_history(x64):
    result = gradfit.descend(X, np.c_[y, 1e-9 * y], method="cg", history=16)
    assert distance(result.theta[:, 1], 1e-9 * lstsq_theta(X, y)) < 1e-9
    assert result.history.step.max() == result.steps
    np.testing.assert_array_equal(result.history.theta[result.steps], result.theta)


def test_the_rate_and_the_path_never_seem_to_have_a_derivative_of_zero(x64):
    def run(rate, steps):
        return gradfit.descend(X, y, learning_rate=rate, max_steps=steps, history=8)

    slope = jax.jit(jax.grad(lambda rate, steps: run(rate, steps).cost))
    assert np.isnan(slope(0.5, 3))
    assert slope(0.5, 5000) == 0
    assert np.isnan(jax.jvp(lambda rate: run(rate, 5000).history.theta[1], (0.5,), (1.0,))[1]).all()


def test_a_parameter_of_the_loss_has_a_derivative(x64):
    def slope(width):
        return gradfit.descend(X, 10 * y, loss=lambda r: jnp.hypot(r, width)).theta[1]

    values, derivatives = map(np.asarray, jax.jit(jax.vmap(jax.value_and_grad(slope)))(np.array([1.001, 1, 0.999])))
    assert derivatives[1] == pytest.approx(values @ [500, 0, -500], 1e-3)


def test_all_levels_of_a_category_over_many_rows():
    level = np.arange(10_000) % 3
    result = gradfit.descend(np.eye(3)[level], 10.0 + level)
    assert result.converged
    np.testing.assert_allclose(result.theta, [11, -1, 0, 1], atol=1e-4)


def test_an_offset_column_is_never_dropped():
    year = 2016.0 + np.arange(200) % 4
    assert gradfit.descend(np.c_[year, year**2], (year - 2017) ** 2).theta[2] == pytest.approx(1, rel=0.01)
