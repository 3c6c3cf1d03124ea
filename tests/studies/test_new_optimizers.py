"""A user's optimizer as a function of the rate, schedules, and the contest in `compare`."""

import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from support import distance, lstsq_theta, no_compilation, problem

import gradfit
from gradfit.cli import main
from gradfit.sklearn import Regressor

X, y = problem(64, 3)
DESIGN = np.c_[np.ones(len(y)), X]
STEPS = {"tol": 0, "max_steps": 12}


def halved(rate):
    return optax.scale(-rate / 2)


def by_hand(rates, momenta=(0,), looks_ahead=False):
    theta = velocity = np.zeros(4)
    for count in range(12):
        gradient, beta = DESIGN.T @ (DESIGN @ theta - y) / len(y), momenta[count % len(momenta)]
        velocity = beta * velocity + gradient
        theta = theta - rates[count % len(rates)] * (gradient + beta * velocity if looks_ahead else velocity)
    return theta


def test_a_function_of_the_rate_is_a_method_everywhere():
    options, expected = {"method": halved, **STEPS}, by_hand([0.2])
    with jax.enable_x64(True):
        traced = np.asarray(jax.jit(lambda rate: gradfit.descend(X, y, learning_rate=rate, **options).theta)(0.4))
    found = [
        gradfit.fit(X, y, learning_rate=0.4, **options).theta,
        gradfit.fit(X, y, learning_rate=lambda count: 0.4 + 0 * count, **options).theta,
        gradfit.sweep(X, y, [0.1, 0.4], **options)[1].theta,
        Regressor(learning_rate=0.4, **options).fit(X, y).model_.theta,
        traced,
    ]
    np.testing.assert_allclose(found, [expected] * 5, rtol=1e-10)
    with no_compilation():
        assert gradfit.fit(X, y, learning_rate=0.3, **options).learning_rate == 0.3


def test_it_takes_the_steps_of_the_transformation_that_it_makes():
    options = {"batch_size": 8, "average": True, **STEPS}
    runs = gradfit.sweep(X, y, [0.01, 0.1], method=optax.adam, seeds=[3, 4], **options)
    assert distance(runs[3].theta, gradfit.fit(X, y, method=optax.adam(0.1), seed=4, **options).theta) < 1e-10
    assert np.isnan(runs.stable_rate)


@pytest.mark.parametrize("method", ["gd", optax.sgd])
def test_an_array_of_rates_repeats_and_resumes(method):
    rates = [0.3, 0.5, 1.7, 0.5, 0.1]
    first = gradfit.fit(X, y, method=method, learning_rate=rates, tol=0, max_steps=7)
    assert first.learning_rate is None
    assert distance(gradfit.fit(X, y, resume=first, max_steps=5).theta, by_hand(rates)) < 1e-12
    with no_compilation():
        gradfit.fit(X, y, method=method, learning_rate=np.array(rates) / 2, tol=0, max_steps=7)


def test_chebyshev_steps_meet_their_bound_and_have_derivatives():
    least, *_, greatest = np.linalg.eigvalsh(DESIGN.T @ DESIGN / len(y))
    rates = 2 / (greatest + least + (greatest - least) * np.cos(np.pi * (np.arange(12) + 0.5) / 12))
    root = (greatest / least) ** 0.5
    model = gradfit.fit(X, y, learning_rate=rates, **STEPS)
    assert distance(model.theta, lstsq_theta(X, y)) < 2 * ((root - 1) / (root + 1)) ** 12
    with jax.enable_x64(True):
        slopes = jax.grad(
            lambda rates: gradfit.descend(X, y, learning_rate=rates, derivative="unrolled", **STEPS).theta[1]
        )
        found = float(slopes(rates)[2])
    assert found == pytest.approx((by_hand(rates + (np.arange(12) == 2))[1] - by_hand(rates)[1]), rel=1e-6)


@pytest.mark.parametrize("method", ["momentum", "nesterov"])
def test_the_momentum_may_be_a_schedule(method):
    momenta = np.arange(12) / (np.arange(12) + 3)
    for momentum in (momenta, lambda count: count / (count + np.float64(3))):
        model = gradfit.fit(X, y, method=method, learning_rate=0.3, momentum=momentum, **STEPS)
        assert distance(model.theta, by_hand([0.3], momenta, method == "nesterov")) < 1e-12
        assert model.momentum is None
    assert gradfit.fit(X, y, method=method, momentum=momenta).converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": optax.adam}, "give a learning_rate"),
        ({"method": abs, "learning_rate": 1}, "turn a rate into an optax transformation"),
        ({"method": lambda rate: optax.sgd(float(rate)), "learning_rate": 1}, "jax.numpy alone"),
        ({"learning_rate": [0.1, -0.1]}, "positive number, not -0.1"),
        ({"learning_rate": [0.1, np.nan]}, "positive number"),
        ({"learning_rate": []}, "no values"),
        ({"learning_rate": [[0.1]]}, "one for each update"),
        ({"method": "momentum", "momentum": [0.5, 1]}, "below 1"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gradfit.fit(X, y, **options)


def scaled(factor, rate):
    return optax.scale(-factor * rate)


@pytest.mark.parametrize("factor", [1e-6, 1, 1e9])
def test_compare_tunes_a_rate_however_far_off_it_lies(factor):
    least, *_, greatest = np.linalg.eigvalsh(DESIGN.T @ DESIGN / len(y))
    result = gradfit.compare(X, y, {"mine": partial(scaled, factor)}, repeats=1)
    assert result["mine"].status == "converged"
    assert result["mine"].learning_rate * factor == pytest.approx(2 / (least + greatest), rel=0.1)
    assert f"{result['mine'].learning_rate:.3g}" in str(result)


def test_outside_solvers_join_the_table_and_the_figures():
    def spoiling(X, y):
        X *= 2

    solvers = {"lapack": lstsq_theta, "rough": lambda *data: lstsq_theta(*data).round(2), "bad": spoiling}
    result = gradfit.compare(X, y, ["gd", halved], solvers=solvers | {"short": lambda X, y: X[0]}, repeats=2)
    assert [timing.status for timing in result] == ["converged"] * 3 + ["inexact", "failed", "failed"]
    assert result[1].method == "halved(rate)"
    assert (len(result["lapack"].times), result["lapack"].error < 1e-13 < 1e-4 < result["rough"].error) == (2, True)
    assert "bad failed: ValueError('output array is read-only')" in str(result)
    assert "must return 4 finite values" in result["short"].failure
    assert str(gradfit.Comparison.from_dict(json.loads(json.dumps(result.to_dict())))) == str(result)

    def legend(figure):
        return [text.get_text() for text in figure.axes[0].get_legend().get_texts()][2:]

    everyone = ["lapack", "rough", "bad: failed", "short: failed"]
    assert legend(gradfit.plot.progress(result)) == legend(gradfit.plot.scaling([result])) == everyone
    assert legend(gradfit.plot.progress(result, against="steps")) == legend(gradfit.plot.conditioning([result])) == []
    with pytest.raises(ValueError, match="solvers take X and y"):
        gradfit.compare(gradfit.compress(X, y), solvers=solvers)


def test_the_command_takes_both_from_a_script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(
        "import numpy as np, optax\nprint('loading')\nadam = optax.adam\n"
        "def solve(X, y):\n    return np.linalg.lstsq(np.c_[np.ones(len(y)), X], y)[0]\n"
    )
    command = "bench --rows 64 --features 3 --repeats 1 --json --methods cg mine.py:adam --solvers mine.py:solve"
    assert main(command.split()) == 0
    methods = json.loads(capsys.readouterr().out)[0]["methods"]
    assert [(each["method"], each["status"]) for each in methods] == [
        (name, "converged") for name in ("cg", "mine.py:adam", "mine.py:solve")
    ]


def test_ten_runs_can_be_told_apart_and_tol_0_is_no_shortfall():
    runs = {f"run {at}": gradfit.fit(X, y, learning_rate=at / 20, history=True, **STEPS) for at in range(1, 11)}
    ax = gradfit.plot.convergence(runs).axes[0]
    assert len({line.get_color() for line in ax.lines}) == len({line.get_marker() for line in ax.lines}) == 10
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(runs)


def test_more_columns_than_rows_get_one_short_warning():
    with pytest.warns(gradfit.RankWarning) as caught:
        gradfit.fit(*problem(10, 40))
    assert [str(each.message) for each in caught] == [
        "40 columns are more than the rows can determine, so the slopes of least norm were returned"
    ]
