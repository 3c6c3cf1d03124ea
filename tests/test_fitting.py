import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import compilations, distance, exact_theta, lstsq_theta, no_compilation, problem

import gradfit
from gradfit.example import RECIPE, X, Y


def test_the_default_is_the_exact_answer_in_float64():
    model = gradfit.fit(X, Y)
    np.testing.assert_array_equal(model.theta, exact_theta(X, Y), strict=True)
    np.testing.assert_allclose([model.intercept, *model.coef, model.cost], [-0.16, 1.07, 0.43775], rtol=1e-14)
    assert model.converged
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(("start", "steps"), [(None, 359), (0, 359), ([0, 0], 359), ([50, 50], 2923)])
def test_the_recipe_takes_the_textbook_number_of_steps(start, steps):
    model = gradfit.fit(X, Y, theta0=start, **RECIPE)
    assert (model.steps, model.status, model.converged) == (steps, "cost_change", False)
    if steps == 359:
        np.testing.assert_allclose(model.theta, [0.00505937, 1.04321455], atol=5e-9)


def test_compression_keeps_the_textbook_iterates():
    X, y = problem(30_000)
    model = gradfit.fit(X + 1, y, method="gd", learning_rate=0.1, tol=0, max_steps=50, history=True, l2=0.2)
    design, theta = np.c_[np.ones(len(y)), X + 1], np.zeros(4)
    assert model.history.step.tolist() == list(range(51))
    for kept, cost in zip(model.history.theta, model.history.cost, strict=True):
        residual = design @ theta - y
        np.testing.assert_allclose(kept, theta, rtol=1e-11, atol=1e-14)
        assert cost == pytest.approx(np.mean(residual**2) / 2 + 0.1 * theta[1:] @ theta[1:], rel=1e-12)
        theta = theta - 0.1 * (design.T @ residual / len(y) + 0.2 * np.append(0, theta[1:]))


def test_the_course_figures(reference):
    x, y = np.loadtxt(reference / "tables/ex1data1.txt", delimiter=",").T
    model = gradfit.fit(x, y, method="gd", learning_rate=0.01, tol=0, max_steps=1500)
    assert (model.steps, model.status, *model.theta.round(4)) == (1500, "max_steps", -3.6303, 1.1664)


def test_a_random_start_follows_its_seed():
    first, again, other = (
        gradfit.fit(X, Y, theta0="random", seed=seed, history=True, **RECIPE).history.theta[0] for seed in (1, 1, 2)
    )
    assert first.tolist() == again.tolist() != other.tolist()
    assert min(*first, *other) >= 0
    assert 1 < max(*first, *other) < 100


def test_a_history_is_bounded_and_keeps_both_ends():
    model = gradfit.fit(X, Y, learning_rate=0.01, history=40)
    steps = model.history.step
    assert 20 < len(steps) <= 40
    assert (steps[:20].tolist(), steps[-1]) == (list(range(20)), model.steps)
    assert (np.diff(steps) > 0).all()
    np.testing.assert_array_equal(model.history.theta[-1], model.theta)


@pytest.mark.parametrize("options", [{}, {"tol": 0, "max_steps": 100}, {"stop": "cost_change", "tol": 1e-5}])
def test_divergence_raises_with_the_largest_stable_rate(options):
    with pytest.raises(gradfit.DivergenceError, match=r"0\.06287") as raised:
        gradfit.fit(X, Y, method="gd", learning_rate=0.063, **options)
    assert raised.value.stable_rate == pytest.approx(0.06287, rel=1e-4)


def test_running_out_of_steps_warns():
    with pytest.warns(gradfit.ConvergenceWarning, match="after 10 steps"):
        model = gradfit.fit(X, Y, learning_rate=0.01, max_steps=10)
    assert (model.status, model.converged) == ("max_steps", False)


def test_a_tolerance_beyond_float64_is_reported_as_a_stall():
    with pytest.warns(gradfit.ConvergenceWarning, match="more steps would not help"):
        assert gradfit.fit(*problem(), tol=1e-20).status == "stalled"


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        ([1, 2, 3], [1, 2], {}, "X has 3 rows but y has 2"),
        (np.ones((2, 5)), np.ones(5), {}, "transposing"),
        (np.ones((2, 2, 2)), [1, 2], {}, "one or two dimensions"),
        (3, 4, {}, "one or two dimensions"),
        ([], [], {}, "no rows"),
        (np.ones((3, 0)), [1, 2, 3], {}, "no columns"),
        ([[1, 2], [3]], [1, 2], {}, "rectangular"),
        (np.array(["a", "b"]), [1, 2], {}, "array of numbers"),
        ([1j, 2], [1, 2], {}, "complex"),
        ([[1, 2], [3, np.inf], [5, 7]], [1, 2, 3], {}, r"X has .*inf.* at row 1, column 1"),
        ([1, None, 3], [1, 2, 3], {}, r"X has NaN at row 1"),
        (np.ma.masked_equal([1, 2, 3], 2), [1, 2, 3], {}, r"X has NaN at row 1"),
        ([1, 2, np.inf], [1, 2, 3], {"missing": "drop"}, "row 2"),
        (2**60 + np.arange(3), [1, 2, 3], {}, "subtract their minimum"),
        (np.ones(3), None, {}, "y is missing"),
        (X, Y, {"weights": [1] * 9}, "each of the 10 rows"),
        (X, Y, {"weights": [1] * 9 + [-1]}, "row 9"),
        (X, Y, {"weights": [np.nan] + [1] * 9}, "row 0"),
        (X, Y, {"weights": [0] * 10}, "every weight is zero"),
        (X, Y, {"l2": -1}, "l2"),
        (X, Y, {"tol": np.nan}, "tol"),
        (X, Y, {"learning_rate": 0}, "learning_rate"),
        (X, Y, {"max_steps": 1.5}, "max_steps"),
        (X, Y, {"method": "newton"}, "method must be one of"),
        (X, Y, {"method": "cg", "learning_rate": 0.1}, "leave out learning_rate"),
        (X, Y, {"method": "qr", "loss": "huber"}, "only the squared loss"),
        (X, Y, {"theta0": [1, 2, 3]}, "theta0 must hold 2"),
        (X, Y, {"history": 10**9}, "at most"),
        (X, Y, {"device": "abacus"}, "not available"),
        (X, Y, {"dtype": np.int32}, "dtype"),
        (X, Y, {"dtype": "foo"}, "dtype"),
        (X, Y, {"loss": lambda r: (r**2).mean()}, "one value for each residual"),
        (X, Y, {"loss": lambda r: np.abs(r)}, "jax.numpy"),
        ("t.csv", None, {"missing": "fill"}, "missing must be one of 'drop', 'level', 'raise'"),
        (X, Y, {"target": "y"}, "does not apply"),
    ],
)
def test_bad_input_is_a_value_error_that_says_where(X, y, options, message):
    with pytest.raises(ValueError, match=message):
        gradfit.fit(X, y, **options)


def test_a_misspelt_option_lists_the_real_ones():
    with pytest.raises(TypeError, match=r"'alpha'.*learning_rate"):
        gradfit.fit(X, Y, alpha=0.01)


def test_fit_under_jit_points_to_descend():
    with pytest.raises(ValueError, match="descend"):
        jax.jit(lambda y: gradfit.fit(X, y).theta)(np.array(Y))


def test_missing_rows_can_be_dropped_and_are_counted():
    model = gradfit.fit([*X, np.nan, 3], [*Y, 1, np.nan], missing="drop")
    assert (model.rows, model.rows_dropped, *model.theta) == (10, 2, *exact_theta(X, Y))


def test_float32_on_request():
    X, y = problem(20_000)
    model = gradfit.fit(X, y, dtype="float32")
    assert (model.theta.dtype, model.converged) == (np.float32, True)
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-5


def test_new_rows_rates_tolerances_penalties_and_limits_do_not_recompile(afresh):
    before = compilations()
    gradfit.fit(*problem(50, 7))
    gradfit.fit(*problem(50, 7), method="momentum", learning_rate=0.1, tol=0, max_steps=1)
    assert compilations() > before
    with no_compilation():
        gradfit.fit(*problem(5_001, 7), l2=1, tol=1e-6, intercept=False, weights=np.arange(5_001))
        gradfit.fit(*problem(77, 7), method="momentum", learning_rate=1e-3, tol=1e-3, l2=0.5, max_steps=10**6)


def test_fits_from_several_threads_agree():
    X, y = problem(300_000, 4)
    expected = gradfit.fit(X, y).theta
    with ThreadPoolExecutor(4) as pool:
        for model in pool.map(lambda _: gradfit.fit(X, y), range(8)):
            np.testing.assert_array_equal(model.theta, expected, strict=True)


def test_a_progress_bar_goes_to_stderr(capsys):
    gradfit.fit(X, Y, learning_rate=0.01, progress=True)
    printed = capsys.readouterr()
    assert (printed.out, "steps" in printed.err) == ("", True)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.processes
def test_ctrl_c_stops_a_run_that_would_take_hours():
    script = """
import os, signal, threading, gradfit
options = dict(X=[1, 2, 3], y=[1, 2, 4], learning_rate=1e-12, tol=0)
gradfit.fit(**options, max_steps=1)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
gradfit.fit(**options, max_steps=2 * 10**9)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "KeyboardInterrupt" in result.stderr


def test_the_default_keeps_to_the_step_limit():
    with pytest.warns(gradfit.ConvergenceWarning, match="after 0 steps"):
        assert not gradfit.fit(*problem(), max_steps=0).theta.any()


def test_collinear_columns_leave_no_nan_for_jax_to_trip_on():
    X, y = problem()
    with jax.debug_nans(True), pytest.warns(gradfit.RankWarning):
        model = gradfit.fit(np.c_[X[:, :2], 0 * y], y)
    assert distance(model.theta[:3], exact_theta(X[:, :2], y)) < 1e-14


def test_a_fit_ignores_the_callers_matmul_precision():
    X, y = problem(3000, noise=0.01)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        model = gradfit.fit(X, y)
    np.testing.assert_array_equal(model.stderr, gradfit.fit(X, y).stderr)


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("options", [{"method": "gd"}, {"method": "momentum", "intercept": False}, {"method": "cg"}])
def test_steps_on_the_rows_are_the_compressed_steps(monkeypatch, in_blocks, options):
    monkeypatch.setattr("gradfit.solve.prepare._BLOCKED_VALUES", 1 if in_blocks else 10**9)
    monkeypatch.setattr("gradfit.solve.on_rows._BLOCK_ROWS", 64)
    X, y = gradfit.synthetic(300, 8, condition=3).arrays()
    y, weights = np.c_[y, 100 * y + X[:, 0]], np.linspace(0, 2, 300)
    options = {**options, "weights": weights, "l2": 0.1, "tol": 0, "max_steps": 5, "history": True}
    plain, compressed = (gradfit.fit(X + 1, y, compress=compress, **options) for compress in (False, True))
    assert (plain.is_compressed, compressed.is_compressed) == (False, True)
    np.testing.assert_allclose(plain.history.theta, compressed.history.theta, rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(plain.history.cost, compressed.history.cost, rtol=1e-10)


def test_compress_false_is_refused_where_there_are_no_steps_or_no_rows():
    X, y = gradfit.synthetic(30, 2).arrays()
    with pytest.raises(ValueError, match="compress"):
        gradfit.fit(X, y, method="qr", compress=False)
    with pytest.raises(ValueError, match="pass the rows"):
        gradfit.fit(gradfit.compress(X, y), compress=False)


def test_the_model_tells_the_curvature_and_the_rate_that_it_used(tmp_path):
    X, y = gradfit.synthetic(200, 4, condition=5).arrays()
    design = np.c_[np.ones(200), X]
    eigenvalues = np.linalg.eigvalsh(design.T @ design / 200)
    options = {"method": "momentum", "precondition": "none", "tol": 0, "max_steps": 20}
    model = gradfit.fit(X, y, **options)
    np.testing.assert_allclose(model.curvature, eigenvalues[[0, -1]])
    again = gradfit.fit(X, y, learning_rate=model.learning_rate, momentum=model.momentum, **options)
    np.testing.assert_allclose(again.theta, model.theta, rtol=1e-12)
    model.save(tmp_path / "model.json")
    loaded = gradfit.load(tmp_path / "model.json")
    assert (loaded.curvature, loaded.learning_rate) == (model.curvature, model.learning_rate)
    assert gradfit.fit(X, y, method="qr").curvature is None
