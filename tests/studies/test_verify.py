import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from support import problem, s, t, z

import gradfit
from bench import general_gradients, gradients
from gradfit.cli import main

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
    assert not gradfit.verify(X, y, gradient, cost=lambda theta, X, y: np.sum(np.exp(theta))).ok


def test_many_equal_rows_raise_no_false_alarm():
    assert gradfit.verify(np.arange(200_000) % 2 / 3, np.full(200_000, 0.1), l2=0.1).ok
    X, y = problem(20_000, 2)
    assert gradfit.verify(np.float32(X + 1e6), np.float32(y + 1e4)).ok


X, y = DATA["plain"]


def hessian(theta, X, y):
    design = np.c_[np.ones(len(y)), X]
    return design.T @ design / len(y)


@pytest.mark.parametrize("seed", range(24))
def test_the_suite_raises_no_false_alarm_and_catches_its_mistakes(seed):
    case = gradients.case(seed, shapes=[(100, 3)])
    report = gradfit.verify(case.X, case.y, case.gradient(None), seed=seed, **case.options)
    assert (report.ok, report.diagnosis) == (True, ""), case.label
    for mistake in case.mistakes:
        report = gradfit.verify(case.X, case.y, case.gradient(mistake), seed=seed, **case.options)
        if gradients.can_show(case, mistake, report):
            assert not report.ok, (case.label, mistake)
            assert gradients.MISTAKES[mistake] in report.diagnosis, (case.label, mistake)


@pytest.mark.parametrize(
    ("gradient", "precision"),
    [
        (right, "float64"),
        (jax.grad(gradfit.cost), "float32"),
        (lambda *given: np.float64(jax.grad(gradfit.cost)(*given)) + 0 * given[0], "float32"),
        (lambda theta, X, y: right(theta, X, y + (X @ theta[1:] - np.float32(X @ theta[1:]))), "float32"),
        (lambda *given: jnp.asarray(right(*given), jnp.bfloat16), "bfloat16"),
    ],
)
def test_a_function_is_judged_by_the_precision_that_it_computes_in(gradient, precision):
    report = gradfit.verify(X, y, gradient)
    assert (report.ok, report.precision) == (True, precision)
    assert f"agree in {precision}" in str(report)
    assert len(str(report).splitlines()) == 3


def test_a_slip_below_float32s_rounding_is_not_excused_in_float64():
    report = gradfit.verify(X, y, lambda *given: right(*given) * (1 + 1e-7))
    assert report.diagnosis == "Your gradient is 1.0000001 times the right one."
    with jax.enable_x64(True):
        assert gradfit.verify(X, y, jax.grad(gradfit.cost)).precision == "float64"


def test_a_point_on_a_kink_is_moved_off_it():
    def lasso(theta, X, y):
        return gradfit.cost(theta, X, y) + 0.1 * abs(theta[1:]).sum()

    def absolute(theta, X, y):
        signs = np.sign(theta[0] + X @ theta[1:] - y)
        return np.append(signs.mean(), signs @ X / len(y))

    reports = [
        gradfit.verify(X, y, lambda theta, *data: right(theta, *data) + [0, 0.1, 0.1] * np.sign(theta), cost=lasso),
        gradfit.verify(X, y.round() - 2, absolute, loss=jnp.abs),
    ]
    assert [(report.ok, report.kinks) for report in reports] == [(True, [0])] * 2
    assert "step off a kink" in str(reports[0])
    assert "is NaN in" in gradfit.verify(X, y, lambda theta, *data: right(theta, *data) * (theta / theta)).diagnosis


def test_functions_get_y_in_the_shape_given_and_a_broadcast_is_caught():
    def averaged(theta, X, y):
        residual = theta[0] + X @ theta[1:] - y
        return np.append(residual.mean(), np.atleast_2d(residual @ X).mean(axis=0) / len(y))

    def cost(theta, X, y):
        return ((theta[0] + X @ theta[1:] - y) ** 2).mean()

    assert gradfit.verify(X, y[:, None], lambda theta, X, y: right(theta, X, y[:, 0])).ok
    for options in ({"gradient": right}, {"gradient": averaged}, {"cost": cost}):
        assert "broadcasts y of shape (100, 1)" in gradfit.verify(X, y[:, None], **options).diagnosis


@pytest.mark.parametrize(
    ("gradient", "diagnosis"),
    [
        (lambda *given: right(*given)[1:], "has no entry for the intercept"),
        (lambda *given: np.outer(right(*given), [1, 1]), "returned the shape (3, 2), but must hold 3 values"),
        (lambda *given: right(*given) * [1, 1, -1], "has the wrong sign in x2"),
        (lambda *given: right(*given) + np.array([0, 1e-3, 0]), "differs from autodiff in x1."),
    ],
)
def test_the_diagnosis_comes_first(gradient, diagnosis):
    report = gradfit.verify(X, y, gradient)
    assert diagnosis in str(report).splitlines()[0] == report.diagnosis


@pytest.mark.parametrize(
    "params",
    [{"w": np.zeros(2), "b": 0.0}, (np.zeros(2), np.zeros(1)), {"a": {"bias": 0.0, "kernel": np.zeros((2, 1))}}],
)
def test_parameters_may_be_any_pytree(params):
    def cost(params, X, y):
        b, w = sorted(jax.tree.leaves(params), key=np.size)
        return ((b + X @ w.ravel() - y) ** 2).mean() / 2

    for options in ({}, {"cost": cost}):
        assert gradfit.verify(X, y, jax.grad(cost), hessian=jax.hessian(cost), params=params, **options).ok


def test_entries_are_named_by_their_paths():
    def network(params, X, y):
        return ((jnp.tanh(X @ params["hidden"]["w"]) @ params["out"] - y) ** 2).mean()

    def gradient(params, X, y):
        found = jax.grad(network)(params, X, y)
        return {**found, "hidden": {"w": found["hidden"]["w"].at[1, 2].set(0)}}

    options = {"cost": network, "params": {"hidden": {"w": np.linspace(-1, 1, 6).reshape(2, 3)}, "out": np.ones(3)}}
    assert gradfit.verify(X, y, jax.grad(network), **options).ok
    assert gradfit.verify(X, y, gradient, **options).diagnosis.startswith("Your gradient has lost hidden.w[1, 2]")


def test_no_intercept_several_targets_and_another_loss():
    def clipped(theta, X, y):
        return X.T @ np.clip(X @ theta - y, -1, 1) / len(y)

    targets = np.c_[y, 5 * y[::-1]]
    assert gradfit.verify(X, targets, clipped, intercept=False, loss=gradfit.huber(1)).ok
    assert gradfit.verify(X, targets, weights=s, l2=0.1).ok
    assert gradfit.verify(X, targets, intercept=False).names[:2] == ["x1 for y1", "x1 for y2"]
    assert "averaged over the targets" not in gradfit.verify(X, targets, clipped, intercept=False).diagnosis != ""


@pytest.mark.parametrize("features", [2, 70], ids=["entry by entry", "random directions"])
def test_a_hessian_is_checked_and_diagnosed(features):
    X, y = problem(100, features)

    def spoilt(*given):
        return hessian(*given) + 1e-6 * np.outer(np.arange(features + 1) == 2, np.arange(features + 1) == 1)

    assert gradfit.verify(X, y, right, hessian=hessian).ok
    assert gradfit.verify(X, y, hessian=hessian, l2=0.1).diagnosis == "Your Hessian leaves out the penalty."
    assert gradfit.verify(X, y, hessian=hessian, weights=s).diagnosis == "Your Hessian ignores the weights."
    assert gradfit.verify(X, y, hessian=spoilt).diagnosis == "Your Hessian differs from autodiff in (x2, x1)."


@pytest.mark.parametrize("features", [2, 300], ids=["entry by entry", "random directions"])
def test_a_wrong_derivative_inside_the_cost_is_located(features):
    def cost(theta, X, y):
        return gradfit.cost(theta.at[2].set(jax.lax.stop_gradient(theta[2])), X, y)

    assert (
        "Finite differences against autodiff fails in x2,"
        in gradfit.verify(*problem(100, features), cost=cost).diagnosis
    )


def test_there_is_no_limit_on_the_columns():
    wide = scipy.sparse.random_array((2_000, 50_000), density=1e-3, format="csr", rng=np.random.default_rng(0))
    report = gradfit.verify(wide, np.sin(np.arange(2_000)), lambda *given: right(*given) * (np.arange(50_001) != 0))
    assert report.diagnosis.startswith("Your gradient has lost intercept")


def test_a_function_cannot_change_the_users_arrays():
    def careless(theta, X, y):
        found = right(theta, X, y)
        X *= 2
        y *= 2
        theta *= 2
        return found

    for rows in (100, 600_000):
        X, y = problem(rows, 2)
        assert gradfit.verify(X, y, careless).ok
        np.testing.assert_array_equal(X, problem(rows, 2)[0])


def test_a_cost_that_overflows_far_out_is_checked_nearer_in():
    def poisson(theta, X, y):
        return (jnp.exp(theta[0] + X @ theta[1:]) - y * (theta[0] + X @ theta[1:])).mean()

    assert gradfit.verify(X, 1000 * abs(y), jax.grad(poisson), cost=poisson).ok


def test_the_plot_shows_a_slope_of_two_only_for_the_right_gradient():
    _, taylor = gradfit.plot.verify(gradfit.verify(X, y, lambda *given: 2 * right(*given))).axes
    slopes = [np.diff(np.log(line.get_ydata()[14:17:2])) / np.log(10) for line in taylor.lines[:2]]
    np.testing.assert_allclose(slopes, [[2], [1]], atol=0.02)


def test_the_command_takes_it_all_and_prints_json(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(
        "import numpy as np\nprint('loading')\nparams = {'w': np.zeros(1)}\n"
        "def gradient(p, X, y):\n    return {'w': X.T @ np.clip(X @ p['w'] - y, -1, 1) / len(y)}\n"
        "import gradfit\nloss = gradfit.huber(1)\n"
        "def hessian(p, X, y):\n    return X.T @ ((abs(X @ p['w'] - y) <= 1)[:, None] * X) / len(y)\n"
    )
    command = ["verify", "--no-intercept", "--loss", "mine.py:loss", "--json", "--plot", "v.png"]
    command += [word for name in ("gradient", "hessian", "params") for word in (f"--{name}", f"mine.py:{name}")]
    assert (main(command), json.loads(capsys.readouterr().out)["ok"], Path("v.png").exists()) == (0, True, True)
    assert main([*command, "--l2", "0.5"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["diagnosis"], result["checks"][1]["mismatches"][0]["entry"]) == (
        "Your gradient leaves out the penalty.",
        "w[0]",
    )


def test_a_constant_in_the_cost_hides_no_mistake():
    X, y = np.float32(np.linspace(1, 2, 12)), np.float32(np.linspace(0, 1e-3, 12))

    def doubled(theta, X, y):
        slopes = np.tanh(theta[0] + X @ theta[1:] - y)
        return np.float32(2 * np.append(slopes.mean(), slopes @ X / len(y)))

    report = gradfit.verify(X[:, None], y, doubled, loss=lambda r: jnp.logaddexp(r, -r))
    assert not report.ok
    assert "2" in report.diagnosis


@pytest.mark.parametrize("seed", range(28))
def test_general_functions_raise_no_false_alarm_and_their_mistakes_are_caught(seed):
    case = general_gradients.case(seed, sizes=(2, 5))
    right = case.verify(False)
    assert right.ok, (case.label, right)
    assert ("finite differences: agree" in str(right)) == bool(seed % 2)
    assert not (case.can_show and case.verify(True).ok), case.label


def test_the_data_of_a_users_cost_is_untouched():
    seen, words = [], ["a", "bb"]

    def gradient(p, *data):
        seen.append(data)
        return 2 * p

    for data in [(words, None), (np.arange(6, dtype=np.uint8).reshape(3, 2), np.array([True, False, True]))]:
        assert gradfit.verify(*data, gradient, cost=lambda p, *_: (p**2).sum(), params=np.ones(4)).ok
    assert seen[0][0] is words
    assert [part.dtype for part in seen[-1]] == [np.uint8, bool]
    with pytest.raises(ValueError, match="give params"):
        gradfit.verify(words, cost=lambda p, _: p.sum())
    with pytest.raises(ValueError, match="needs X and y"):
        gradfit.verify(gradient=gradient)


def test_a_function_that_raises_gives_a_failed_report():
    def broken(*_):
        raise KeyError("w2")

    for name, options in {
        "gradient": {"gradient": broken},
        "Hessian": {"hessian": broken},
        "cost": {"cost": broken},
    }.items():
        report = gradfit.verify(X, y, **options)
        assert str(report).startswith(f"Your {name} raised KeyError('w2'); it was given theta (3,)")
        assert not report.to_dict()["ok"]


def test_a_cost_in_plain_python_may_leave_its_domain_and_have_a_hessian():
    options = {"cost": lambda x: sum(map(math.log, x)), "gradient": lambda x: 1 / x, "params": np.array([1e-3, 4.0])}
    report = gradfit.verify(hessian=lambda x: np.diag(-(x**-2)), **options)
    assert report.ok, report
    assert len(gradfit.plot.verify(report).axes) == 2
    assert gradfit.verify(hessian=lambda x: np.diag(x**-2), **options).diagnosis == "Your Hessian has the wrong sign."
    with pytest.raises(ValueError, match="give a gradient"):
        gradfit.verify(cost=options["cost"], params=np.ones(2))


def test_a_numpy_cost_in_float32_is_allowed_for_and_a_noisy_one_proves_nothing():
    options, rng = {"gradient": np.cos, "params": np.array([0.3, 1.1])}, np.random.default_rng(0)
    assert gradfit.verify(cost=lambda x: float(np.sin(np.float32(x)).sum()), **options).ok
    assert "too noisy" in gradfit.verify(cost=lambda x: np.sin(x).sum() + rng.normal(), **options).diagnosis


@pytest.mark.parametrize(("size", "place"), [(40, "theta[7]"), (5000, "differences in")])
def test_a_numpy_cost_of_many_parameters_takes_few_calls(size, place):
    calls = []

    def cost(x):
        calls.append(1)
        return np.sin(x).sum()

    assert gradfit.verify(cost=cost, gradient=np.cos, params=np.ones(size)).ok
    assert len(calls) < 6000
    report = gradfit.verify(cost=cost, gradient=lambda x: np.cos(x) * (np.arange(size) != 7), params=np.ones(size))
    assert place in report.diagnosis


def test_an_array_that_the_cost_closes_over_still_serves_in_32_bits():
    order = np.array([2, 0, 1])

    def cost(x):
        return (jnp.asarray(x)[order] ** 3).sum()

    assert gradfit.verify(cost=cost, gradient=jax.grad(cost), params=np.ones(3)).ok
    assert cost(jnp.ones(3)) == 3
