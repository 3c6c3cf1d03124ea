import numpy as np
import pytest
import scipy.stats

import gradfit

POWER_LAW = np.arange(1, 7) ** -1.5


def test_the_rows_have_the_chosen_spectrum_and_theta():
    theta = np.arange(7.0)
    data = gradfit.synthetic(200_000, 6, spectrum=POWER_LAW, theta=theta, noise=0)
    X, y = data.arrays()
    np.testing.assert_allclose(np.linalg.eigvalsh(np.cov(X.T))[::-1], POWER_LAW, rtol=0.02)
    np.testing.assert_allclose(y, theta[0] + X @ theta[1:], atol=1e-12)
    assert data.condition == pytest.approx(6**0.75)


def test_a_draw_is_new_rows_from_the_same_population():
    data = gradfit.synthetic(50, 3, condition=4, noise=0)
    draws = [data, data.draw(50), data.draw(50, seed=1), data.draw(50).draw(50)]
    assert len({draw.arrays()[0][0, 0] for draw in draws}) == 4
    np.testing.assert_array_equal(data.draw(50, seed=1).arrays()[0], draws[2].arrays()[0])
    np.testing.assert_allclose(gradfit.fit(data.draw(50)).theta, data.theta, rtol=1e-10)


@pytest.mark.parametrize("population", [{}, {"condition": 8}, {"spectrum": POWER_LAW}])
def test_excess_risk_is_the_gap_in_cost_on_many_new_rows(population):
    data = gradfit.synthetic(10, 6, noise=0, **population)
    path = data.theta + np.random.default_rng(0).standard_normal((3, 7))
    X, y = data.draw(200_000).arrays()
    measured = [((theta[0] + X @ theta[1:] - y) ** 2).mean() / 2 for theta in path]
    np.testing.assert_allclose(data.excess_risk(path), measured, rtol=0.02)
    assert data.excess_risk(path[1]) == pytest.approx(data.excess_risk(path)[1])
    assert data.excess_risk(data.theta) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spectrum": [1, 2]}, "spectrum must hold 3"),
        ({"spectrum": [1, 2, -1]}, "negative"),
        ({"spectrum": [1, 2, 3], "condition": 2}, "leave out condition"),
        ({"theta": [1, 2, 3]}, "theta must hold 4"),
        ({"theta": [1, 2, 3, np.nan]}, "finite"),
    ],
)
def test_a_bad_population_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gradfit.synthetic(10, 3, **options)


def test_excess_risk_refuses_a_theta_without_its_intercept():
    with pytest.raises(ValueError, match="must end in 4 values"):
        gradfit.synthetic(10, 3).excess_risk([1, 2, 3])


def test_the_numbers_are_independent_standard_normals():
    X, y = gradfit.synthetic(400_000, 5, theta=np.zeros(6), seed=7).arrays()  # more than one block
    values = np.column_stack([X, y])
    assert scipy.stats.kstest(values.ravel(), "norm").pvalue > 0.01
    np.testing.assert_allclose(np.cov(values.T), np.eye(6), atol=0.008)
    spectrum = abs(np.fft.rfft(X.ravel())) ** 2
    autocorrelation = np.fft.irfft(spectrum) / X.size
    assert abs(autocorrelation[1:]).max() < 0.005  # at every lag, so no piece repeats another
    assert abs(values).max() > 4.5


@pytest.mark.optimized
def test_the_host_and_a_device_make_the_same_rows_and_fewer_rows_are_the_first_of_more():
    data = gradfit.synthetic(30_000, 5, condition=3)
    fewer = gradfit.synthetic(7, 5, condition=3).arrays()
    for on_host, on_device, first in zip(data.arrays(), data.device_arrays(), fewer, strict=True):
        np.testing.assert_allclose(on_device, on_host, rtol=0, atol=1e-14)
        np.testing.assert_allclose(first, on_host[:7], rtol=0, atol=1e-14)


def test_a_draw_without_a_seed_is_none_of_those_that_a_study_fits():
    data = gradfit.synthetic(5, 2)
    assert not np.isin(data.draw(5).arrays()[1], [data.draw(5, seed=seed).arrays()[1] for seed in range(3)]).any()
