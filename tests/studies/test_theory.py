"""The exact mean risk of SGD, against simulation and against the full recursion in matrices."""

import jax
import numpy as np
import pytest

import gradfit

DATA = gradfit.synthetic(60, 3, spectrum=[1, 0.5, 0.1], noise=0.7, seed=1)
CASES = [
    (0.1, {"batch_size": 1}),
    (0.5, {"batch_size": 5, "intercept": False}),
    (0.1, {"batch_size": 4, "momentum": 0.6}),
    (0.15, {"batch_size": 2, "average": True, "theta0": [1, 0, -1, 2]}),
    ([0.05, 0.2], {"batch_size": 3, "momentum": 0.5, "average": 4, "intercept": False}),
]


def online(rate, options):
    method = "momentum" if "momentum" in options else "sgd"
    return {"method": method, "learning_rate": rate, "count": "batches", "tol": 0, "max_steps": 12, **options}


@pytest.mark.parametrize(("rate", "options"), CASES)
def test_it_is_the_mean_of_a_thousand_runs(rate, options):
    X, y = DATA.draw(60_000).arrays()
    run = jax.vmap(lambda X, y: gradfit.descend(X, y, history=13, **online(rate, options)).history.theta)
    risks = DATA.excess_risk(run(X.reshape(1000, 60, 3), y.reshape(1000, 60)))
    gaps = abs(risks.mean(axis=0) - DATA.expected_risk(rate, 12, **options))
    assert (gaps < 3 * risks.std(axis=0) / 1000**0.5 + 1e-6).all()


def test_it_is_the_recursion_of_the_whole_covariance():
    """The moments of the rows come from a quadrature that is exact for them."""
    data, (nodes, weights) = gradfit.synthetic(9, 1, spectrum=[2], noise=0.5), np.polynomial.hermite_e.hermegauss(4)
    rate, beta, expected = 0.2, 0.4, []
    state = np.r_[-data.theta, 0, 0, -data.theta]  # the error, the velocity and the mean error
    moments, one = np.outer(state, state), np.eye(2)
    for share in 1 / np.arange(1, 9):
        expected.append((moments[4, 4] + 2 * moments[5, 5]) / 2)
        after = 0
        for node, weight in zip(nodes, weights / weights.sum(), strict=True):
            row = np.array([1, 2**0.5 * node])
            velocity = np.hstack([np.outer(row, row), beta * one, 0 * one, 0.5 * row[:, None]])
            error = np.eye(2, 7) - rate * velocity
            step = np.vstack([error, velocity, (1 - share) * np.eye(2, 7, 4) + share * error])
            after += weight * (step[:, :6] @ moments @ step[:, :6].T + step[:, 6:] @ step[:, 6:].T)
        moments = after
    np.testing.assert_allclose(data.expected_risk(rate, 7, momentum=beta, average=True), expected, rtol=1e-12)


@pytest.mark.parametrize("options", [{}, {"batch_size": 8, "momentum": 0.9}, {"batch_size": 3, "intercept": False}])
def test_the_mean_is_bounded_just_under_the_stable_rate_and_grows_just_over(options):
    under, over = (DATA.expected_risk(share * DATA.stable_rate(**options), 30_000, **options) for share in (0.99, 1.01))
    assert under[-1] == pytest.approx(under[-1000], rel=1e-6)
    assert over[-1] > 1e6 * over[0]


def test_the_stable_rate_has_its_known_values():
    data = gradfit.synthetic(9, 10, intercept=False)
    assert data.theta[0] == 0
    assert data.stable_rate(intercept=False) == pytest.approx(2 / 12)
    assert data.stable_rate(10**9, 0.5) == pytest.approx(3)


def test_theory_is_drawn_for_the_first_pass_of_plain_sgd_alone():
    def lines(**options):
        model = gradfit.fit(DATA, history=True, **online(0.1, {"batch_size": 6, **options}))
        return [
            line.get_ydata() for line in gradfit.plot.convergence(model, population=DATA, theory=True).axes[0].lines
        ]

    expected = np.append(DATA.expected_risk(0.1, 10, batch_size=6), [np.nan] * 2)
    np.testing.assert_allclose(lines()[1], expected)
    assert [len(lines(**options)) for options in ({"l2": 1}, {"method": "adam"}, {"sampling": "replace"})] == [1] * 3
    result = gradfit.compare(DATA, methods={"sgd": online(0.1, {"batch_size": 6, "history": True})}, repeats=1)
    figure = gradfit.plot.progress(result, show="excess_risk", against="steps", theory=True)
    np.testing.assert_allclose(figure.axes[0].lines[-1].get_ydata(), expected)
    assert "did not converge" not in figure.axes[0].texts[0].get_text()


def test_bands_can_show_the_mean_and_its_standard_error():
    ax = gradfit.plot.bands([1, 2], {"a": [[1, 1], [1, 1], [7, 1]]}, center="mean").axes[0]
    assert (ax.lines[0].get_ydata()[0], set(ax.patches[0].get_xy()[:, 1].round(9))) == (3, {1, 5})
