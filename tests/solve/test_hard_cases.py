"""Small inputs that other regression tools get wrong, and their neighbours."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy import c_
from support import distance, exact_theta, lstsq_theta, problem, s, t, z

import gradfit

OFFSET = np.float32(c_[5000 + t, 5000 + s])
UNIQUE = {
    "columns of very different size": (c_[1e6 * t, t % 2], 1 + 2 * t + 3 * (t % 2), [1, 2e-6, 3]),
    "offset float32": (OFFSET, np.float32(1 + OFFSET @ [2, -3]), [1, 2, -3]),
    "timestamps": (1.7e9 + 60 * t, 5 + 3 * t, [-84999995, 0.05]),
    "large integers": (np.arange(100) * 10**8, 1 + 2 * t, [1, 2e-8]),
    "unscaled feature": (1000 + 30 * t, 5e4 + 100 * (1000 + 30 * t), [5e4, 100]),
    "tiny units": (z, 1e-4 * (1 + 2 * z), [1e-4, 2e-4]),
    "column-shaped y": (z, (1 + 2 * z)[:, None], [1, 2]),
    "an offset near float64's limit": (c_[1e15 + t, s], 2 * t + s, [-2e15, 2, 1]),
    "an offset near float32's limit": (np.float32(c_[1e7 + t % 2, s]), t % 2 + s, [-1e7, 1, 1]),
    "an offset in y": (c_[t, s], 2.0**40 + 2 * t - s, [2.0**40, 2, -1]),
    "squares that underflow": (c_[1e-200 * t, s], 1 + t + s, [1, 1e200, 1]),
    "squares that overflow": (c_[1e200 * t, s], 1 + t + s, [1, 1e-200, 1]),
    "a huge y": (c_[t, s], 1e200 * (1 + t + s), [1e200] * 3),
    "a tiny y": (c_[t, s], 1e-200 * (1 + t + s), [1e-200] * 3),
    "years and their squares in float32": (
        np.float32(c_[2016 + t % 4, (2016 + t % 4) ** 2]),
        (t % 4 - 1) ** 2,
        [2017**2, -4034, 1],
    ),
    "small integers": (np.int8(c_[t, s]), np.uint8(1 + 2 * t + s), [1, 2, 1]),
    "booleans": (t % 2 == 0, 1 + 2 * (t % 2 == 0), [1, 2]),
    "dates": (np.arange(1, 101).astype("datetime64[D]"), 3 + 2 * t, [1, 2]),
}
FLAT = {
    "collinear columns": (c_[t / 10, t / 10 + 0.3], 1 + t, None, [-0.5, 5, 5], "x1.*x2"),
    "collinear in float32": (np.float32(c_[t / 10, t / 10 + 0.3]), 1 + t, None, [-0.5, 5, 5], "x1.*x2"),
    "all levels of a category": (np.eye(3)[np.arange(100) % 3], 10 + t % 3, None, [11, -1, 0, 1], "x1.*x2.*x3"),
    "the user's own ones column": (c_[np.ones(100), z], 4 + 2 * z, None, [4, 0, 2], r"x1\)$"),
    "weighted constant column": (c_[t / 100, np.full(100, 0.1)], 1 + t / 50, 1 + s / 10, [1, 2, 0], r": X\[:, 1\] "),
    "constant where it has weight": (c_[t, 0.1 + (t < 9)], 1 + t, t >= 9, [1, 1, 0], r": X\[:, 1\] "),
    "constant but for rounding": (c_[t, np.where(s < 3, 0.3, 0.1 + 0.2)], 1 + t, None, [1, 1, 0], r": X\[:, 1\] "),
    "constant but for float32's rounding": (np.float32(c_[t, 0.3 + 3e-8 * (s < 3)]), 1 + t, None, [1, 1, 0], r"x2\)$"),
    "a zero column": (c_[0 * t, t], 1 + t, None, [1, 0, 1], r"x1\)$"),
    "the same in two units": (c_[t, 3 * t], 10 * t, None, [0, 1, 3], "x1.*x2"),
    "beside a tiny column": (c_[t / 7, t / 7, 1e-12 * s], 1 + t + s, None, [1, 3.5, 3.5, 1e12], r"x1.*x2\)$"),
    "one row": ([[1.0, 2.0]], [3.0], None, [3, 0, 0], "more than the rows"),
}
CONTAINERS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=0)[::2],
    "big-endian": lambda X: X.astype(">f8"),
    "float16": np.float16,
    "bfloat16": lambda X: jnp.asarray(X, jnp.bfloat16),
    "longdouble": np.longdouble,
    "fractions": np.vectorize(Fraction, otypes=[object]),
    "jax": jnp.asarray,
    "pandas": pd.DataFrame,
    "sparse": lambda X: scipy.sparse.coo_matrix(X.reshape(100, -1)),
}


@pytest.mark.parametrize("copies", [1, 64], ids=["small", "large"])
@pytest.mark.parametrize("case", UNIQUE)
def test_a_unique_answer_is_found_without_a_warning(case, copies):
    X, y, expected = UNIQUE[case]
    model = gradfit.fit(np.concatenate([X] * copies), np.concatenate([y] * copies))
    assert model.converged
    np.testing.assert_allclose(model.theta, np.float64(expected), rtol=1e-13 if copies == 1 else 1e-10, strict=True)


@pytest.mark.parametrize("method", ["auto", "qr", "normal"])
@pytest.mark.parametrize("case", FLAT)
def test_flat_directions_get_the_least_norm_and_a_warning_that_names_them(case, method):
    X, y, weights, expected, named = FLAT[case]
    with pytest.warns(gradfit.RankWarning, match=named):
        model = gradfit.fit(X, y, weights=weights, method=method)
    assert model.converged
    tolerance = 1e-6 if "float32" in case else 1e-12
    np.testing.assert_allclose(model.theta, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", FLAT)
def test_a_named_method_ends_on_one_of_the_optima(case):
    X, y, weights, expected, named = FLAT[case]
    with pytest.warns(gradfit.RankWarning, match=named):
        model = gradfit.fit(X, y, weights=weights, method="cg", history=True)
    assert model.converged
    np.testing.assert_array_equal(model.theta, model.history.theta[-1])
    rows = np.float64(X)[slice(None) if weights is None else weights > 0]
    tolerance = 1e-6 if "float32" in case else 1e-12
    np.testing.assert_allclose(model.predict(rows), expected[0] + rows @ expected[1:], rtol=tolerance, atol=tolerance)


def test_two_collinear_groups_of_unlike_size_do_not_mix():
    X = c_[1e9 * t / 7, 1e-9 * s / 3, 1e9 * t / 7, 2e-9 * s / 3]
    with pytest.warns(gradfit.RankWarning):
        model = gradfit.fit(X, 1 + 2 * t / 7 + 5 * s / 3)
    np.testing.assert_allclose(model.theta, [1, 1e-9, 1e9, 1e-9, 2e9], rtol=1e-12)


def test_more_columns_than_rows_give_the_least_norm():
    X, y = problem(15, 30)
    with pytest.warns(gradfit.RankWarning, match="more than the rows"):
        assert distance(gradfit.fit(X, y).theta, lstsq_theta(X, y)) < 1e-13
    assert distance(gradfit.fit(X, y, l2=1e-3).theta, lstsq_theta(X, y, l2=1e-3)) < 1e-13


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_gives_the_same_answer(container):
    convert = CONTAINERS[container]
    np.testing.assert_allclose(gradfit.fit(convert(c_[t, s]), convert(1 + 2 * t - s)).theta, [1, 2, -1], rtol=1e-14)


@pytest.mark.parametrize("options", [{}, {"method": "qr"}, {"loss": "huber"}])
def test_the_arrays_are_never_written_to(options):
    arrays = (*problem(), np.arange(200.0))
    for values in arrays:
        values.flags.writeable = False
    assert gradfit.fit(*arrays[:2], weights=arrays[2], **options).converged


def test_an_unscaled_feature_diverges_under_the_textbook_rate():
    x, y, _ = UNIQUE["unscaled feature"]
    with pytest.raises(gradfit.DivergenceError) as raised:
        gradfit.fit(x, y, method="gd", learning_rate=0.01)
    assert raised.value.stable_rate == pytest.approx(2 / np.mean(x**2), rel=1e-6)


def test_a_tiny_rate_is_not_convergence():
    with pytest.warns(gradfit.ConvergenceWarning):
        assert not gradfit.fit(z, 1e-4 * (1 + 2 * z), method="gd", learning_rate=1e-9).converged


@pytest.mark.parametrize("options", [{}, {"method": "qr"}, {"method": "sgd"}, {"weights": t != 5}])
def test_a_missing_value_is_named(options):
    with pytest.raises(ValueError, match=r"^y .* row 5"):
        gradfit.fit(z, np.where(t == 5, np.nan, 1 + 2 * z), **options)


def test_zero_weights_are_as_good_as_absent_rows():
    y = 1 + 2 * z + np.sin(t)
    model = gradfit.fit(np.where(t < 20, z, 1e300), y, weights=t < 20)
    assert (model.rows, round(model.stderr[1], 3)) == (20, 0.794)
    np.testing.assert_array_equal(model.theta, exact_theta(z[:20], y[:20]))


def test_the_penalty_is_on_the_mean_loss_and_spares_the_intercept():
    np.testing.assert_allclose(gradfit.fit(z, 1 + 2 * z, l2=1).theta, [1, 1], rtol=1e-14)


@pytest.mark.parametrize("method", ["auto", "gd"])
@pytest.mark.parametrize("y", [0 * t, 7 + 0 * t, z**2], ids=["zero", "constant", "uncorrelated"])
def test_a_slope_of_zero_converges(y, method):
    np.testing.assert_allclose(gradfit.fit(z, y, method=method).theta, [y.mean(), 0], atol=1e-14)


@pytest.mark.parametrize("seed", [*range(30), 57, 58, 62, 87])
def test_columns_that_fade_into_rounding_are_fitted_as_well_as_lapack_fits_them(seed):
    X, y = problem(40, 5, condition=10.0 ** (18 + seed % 30 / 3), seed=seed)
    with pytest.warns(gradfit.RankWarning):
        model = gradfit.fit(X, y)
    assert model.cost <= 1.1 * np.mean((c_[np.ones(40), X] @ lstsq_theta(X, y) - y) ** 2) / 2


@pytest.mark.parametrize(("weight", "offset"), [(1e20, 1e9), (1e30, 1e3), (1e60, 0)])
def test_one_vast_weight_does_not_make_the_columns_look_constant(weight, offset):
    (X, y), weights = problem(), np.r_[weight, np.ones(199)]
    assert distance(gradfit.fit(X + offset, y, weights=weights).coef, exact_theta(X + offset, y, weights)[1:]) < 1e-12
