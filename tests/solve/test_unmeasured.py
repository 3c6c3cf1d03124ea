"""With the user's rate and tol=0, steps on many columns take no factor until something asks for one."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from support import calls, distance, problem

import gradfit
from gradfit import routes
from gradfit.data import streams
from gradfit.solve import arriving, prepare

X, y = problem(300, 70)
WEIGHTS = np.linspace(0, 2, 300)
SGD = {"learning_rate": 0.02, "batch_size": 8, "tol": 0, "max_steps": 3, "history": 8}


def both_ways(monkeypatch, fit):
    with monkeypatch.context() as patch:
        for module in (prepare, arriving):
            patch.setattr(module, "factored", None)
        late = fit()
    with monkeypatch.context() as patch:
        for threshold in ("FREE_FACTOR_COLUMNS", "WIDE_COLUMNS"):
            patch.setattr(routes, threshold, 10**9)
        return late, fit()


def assert_same(model, expected):
    assert (model.status, model.steps, model.rows, model.method) == (
        expected.status,
        expected.steps,
        expected.rows,
        expected.method,
    )
    for name in ("theta", "cost", "error", "r_squared", "condition"):
        np.testing.assert_allclose(getattr(model, name), getattr(expected, name), rtol=1e-8, err_msg=name)
    assert model.curvature == pytest.approx(expected.curvature)
    np.testing.assert_allclose(model.history.cost, expected.history.cost, rtol=1e-10)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((X, y), {}),
        (
            (X + 0.3, np.c_[y, -y]),
            {"weights": WEIGHTS, "l2": 0.1, "intercept": False, "history": 50, "count": "batches", "max_steps": 40},
        ),
        ((scipy.sparse.csr_array(X * (X > 0)), y), {}),
        ((X, y), {"batch_size": None, "compress": False}),
        ((X, y), {"loss": gradfit.huber(100.0), "batch_size": None}),
    ],
    ids=["plain", "all", "sparse", "full batch", "another loss"],
)
def test_the_model_is_the_same_without_a_factor(monkeypatch, data, options):
    assert_same(*both_ways(monkeypatch, lambda: gradfit.fit(*data, **SGD | options)))


@pytest.mark.parametrize("options", [{}, {"count": "batches", "max_steps": 5}], ids=["passes", "cut short"])
def test_so_is_that_of_a_stream(monkeypatch, options):
    monkeypatch.setattr(streams, "_MODERATE_VALUES", 0)
    monkeypatch.setattr(streams, "_window_rows", lambda *_: 200)
    monkeypatch.setattr(routes, "WIDE_COLUMNS", 10)
    chunks = [(X[:120], y[:120]), (X[120:], y[120:])]
    assert_same(*both_ways(monkeypatch, lambda: gradfit.fit(chunks, **SGD | options)))
    spoilt = X.copy()
    spoilt[3, 5] = np.nan
    with pytest.raises(ValueError, match="NaN at row 123, column 5"):
        gradfit.fit([chunks[0], (spoilt[:180], y[120:])], **SGD | options)


def test_it_is_saved_copied_and_resumed_as_any_other(tmp_path):
    model = gradfit.fit(X, y, **SGD)
    twin = copy.deepcopy(model)
    model.save(tmp_path / "model.json")
    assert twin.error == gradfit.load(tmp_path / "model.json").error == pickle.loads(pickle.dumps(model)).error > 0
    longer = gradfit.fit(X, y, **SGD | {"max_steps": 6})
    assert distance(gradfit.fit(X, y, resume=model).theta, longer.theta) < 1e-14


def test_rows_that_changed_since_give_no_numbers():
    target = y.copy()
    model, swept = gradfit.fit(X, target, **SGD), gradfit.sweep(X, target, [0.02], batch_size=8, tol=0, max_steps=3)
    target[:2] = target[1], target[0]
    assert np.isnan([model.error, model.r_squared, swept.stable_rate]).all()
    assert "changed" in str(model.summary())


def test_a_rate_that_is_too_high_still_raises_with_the_stable_one(monkeypatch):
    def stable_rate():
        with pytest.raises(gradfit.DivergenceError) as raised:
            gradfit.fit(X, y, **SGD | {"learning_rate": 1.0})
        return raised.value.stable_rate

    late = stable_rate()
    monkeypatch.setattr(routes, "FREE_FACTOR_COLUMNS", 100)
    assert late == pytest.approx(stable_rate())


@pytest.mark.parametrize("features", [3, 70])
def test_synthetic_seeds_step_together_as_they_would_alone(features):
    data, options = gradfit.synthetic(300, features), {"batch_size": 8, "tol": 0, "max_steps": 3, "history": 8}
    with calls() as made:
        runs = gradfit.sweep(data, None, [0.02, 3.0], seeds=[4, 5, 6], **options)
    assert [call.name for call in made].count("start") == 1
    assert [model.status for model in runs] == ["max_steps"] * 3 + ["diverged"] * 3
    for seed, model in zip(runs.seeds, runs, strict=False):
        assert_same(model, gradfit.fit(data.draw(300, seed=seed), learning_rate=0.02, seed=seed, **options))
    assert 0.02 < pickle.loads(pickle.dumps(runs)).stable_rate < 3


def test_compare_still_traces_the_cost():
    (timing,) = gradfit.compare(X, y, {"sgd": SGD}, repeats=1)
    costs = timing.trials[0].trace.cost + gradfit.fit(X, y).cost
    np.testing.assert_allclose(costs, gradfit.fit(X, y, **SGD).history.cost, rtol=1e-9)
