"""Runs whose status, label or message could mislead."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from support import distance, exact_theta, problem

import gradfit

X, y = problem(noise=1)


def test_accumulated_updates_fool_no_stopping_rule():
    settled = gradfit.fit(X, y, method=optax.MultiSteps(optax.sgd(0.5), 4), stop="cost_change")
    assert settled.status == "cost_change"
    assert distance(settled.theta, exact_theta(X, y)) < 1e-3
    options = {"batch_size": 4, "count": "batches", "stop": "validation", "validation": (X, y)}
    early = gradfit.fit(X, y, method=optax.MultiSteps(optax.sgd(0.5), 32), **options)
    assert early.status == "validation"
    assert distance(early.theta, exact_theta(X, y)) < 0.2


@pytest.mark.parametrize(("last", "options"), [(0, {}), (1, {"batch_size": 4, "sampling": "ordered"})])
def test_unrolled_adam_has_a_derivative_where_a_gradient_starts_at_zero(last, options):
    A = np.c_[X[:40], last * (np.arange(40) % 10 == 9)]
    steps = {"method": "adam", "tol": 0, "max_steps": 5, "derivative": "unrolled", **options}
    with jax.enable_x64(True):
        at = jax.jit(jax.value_and_grad(lambda rate: gradfit.descend(A, y[:40], learning_rate=rate, **steps).cost))
        assert float(at(0.05)[1]) == pytest.approx(float(at(0.05 + 1e-6)[0] - at(0.05 - 1e-6)[0]) / 2e-6, rel=1e-6)


def test_a_schedule_free_optimizer_returns_its_evaluation_point():
    optimizer = optax.contrib.schedule_free(optax.sgd(0.1), learning_rate=0.1)
    with jax.enable_x64(True):
        theta = jnp.zeros(4)
        state = optimizer.init(theta)
        for _ in range(20):
            updates, state = optimizer.update(jax.grad(gradfit.cost)(theta, X, y), state, theta)
            theta += updates
        expected = np.asarray(optax.contrib.schedule_free_eval_params(state, theta))
    assert distance(gradfit.fit(X, y, method=optimizer, tol=0, max_steps=20).theta, expected) < 1e-7
    assert distance(theta, expected) > 1e-2


def test_compare_gives_named_methods_no_advantage_and_says_so():
    methods = {"auto": "auto", "ours": "lbfgs", "theirs": optax.lbfgs(), "qr": "qr"}
    found = gradfit.compare(X * [0.1, 0.3, 1], y, methods, repeats=1)
    assert found["ours"].steps == found["theirs"].steps
    assert [each["precondition"] for each in found.to_dict()["methods"]] == ["whiten", "none", "none", None]
    assert repr(found).splitlines()[2].split()[:3] == ["ours", "compressed", "none"]
    assert "preconditioning (auto: whiten, others: none)" in found.conditions
    assert gradfit.compare(X, y, ["gd"], repeats=1, precondition="scale")["gd"].precondition == "scale"


def test_a_comparison_saved_before_that_opens_whole():
    saved = json.loads((Path(__file__).parent / "studies" / "comparison-1.json").read_text("utf-8"))
    again = gradfit.Comparison.from_dict(saved).to_dict()
    for before, after in zip(saved.pop("methods"), again.pop("methods"), strict=True):
        assert before == {name: after.pop(name) for name in before}
        assert not any(after.values())
    assert saved == again


@pytest.mark.parametrize("loss", ["huber", "absolute"])
def test_compare_picks_methods_that_suit_the_loss(loss):
    assert {timing.status for timing in gradfit.compare(X, y, loss=loss, repeats=1)} == {"converged"}


def test_a_scaled_descent_on_wide_data_says_so():
    with pytest.warns(gradfit.RankWarning, match="gd ran with precondition='scale'"):
        model = gradfit.fit(*problem(5, 9), method="gd", history=True)
    assert "precondition='scale'" in repr(model)
    (label,) = gradfit.plot.convergence({"mine": model}).axes[0].get_legend().get_texts()
    assert label.get_text() == "mine, scaled"


def test_a_figure_says_that_a_run_blew_up_just_where_its_status_does():
    data = gradfit.synthetic(4096, 50, spectrum=1 / np.arange(1, 51), noise=0.1)
    runs = gradfit.sweep(data, None, [1, 1.6, 2, 9], batch_size=16, count="batches", max_steps=16)
    is_grey = np.ma.getmaskarray(gradfit.plot.grid(runs).axes[0].images[0].get_array())[0]
    assert is_grey.tolist() == [model.status == "diverged" for model in runs]
    assert is_grey.any()


@pytest.mark.parametrize("other", [gradfit.quantile(0.9), gradfit.huber(2.0), jnp.square])
def test_a_run_does_not_resume_with_another_loss(other):
    model = gradfit.fit(X, y, loss=gradfit.huber(1.0), learning_rate=0.01, tol=0, max_steps=3)
    assert gradfit.fit(X, y, resume=model, loss=gradfit.huber(1.0)).steps == 6
    with pytest.raises(ValueError, match="keeps its loss"):
        gradfit.fit(X, y, resume=model, loss=other)


@pytest.mark.filterwarnings("ignore::gradfit.ConvergenceWarning")
@pytest.mark.parametrize("factor", [-1, 0])
def test_a_broken_loop_shows_in_the_history_and_hides_no_error(afresh, monkeypatch, factor):
    def broken(cost, has_aux, grad=jax.grad):
        return lambda phi: (factor * grad(cost, has_aux=True)(phi)[0], cost(phi)[1])

    monkeypatch.setattr(jax, "grad", broken)
    model = gradfit.fit(X, y, history=True)
    assert distance(model.theta, exact_theta(X, y)) <= 100 * model.error
    path = model.history
    assert path is None or path.step[:2].tolist() != [0, 1] or distance(path.theta[1], model.theta) > 0.1


def test_predict_takes_a_list_of_frames():
    frame = pd.DataFrame({"a": X[:, 0], "y": y})
    model = gradfit.fit(frame, target="y")
    np.testing.assert_array_equal(model.predict([frame[:10], frame[10:]], 0.9), model.predict(frame, 0.9))


def test_too_many_synthetic_columns_are_refused_before_any_row_is_made(monkeypatch):
    monkeypatch.delattr(gradfit.Synthetic, "device_chunks")
    with pytest.raises(ValueError, match="25,000 columns are too many"):
        gradfit.fit(gradfit.synthetic(10**6, 25_000))


def test_verify_allows_a_gradient_that_reuses_its_array():
    out = np.empty(4)

    def gradient(theta, X, y):
        residual = theta[0] + X @ theta[1:] - y
        out[0], out[1:] = residual.mean(), residual @ X / len(y)
        return out

    assert gradfit.verify(X, y, gradient).ok
    assert "returned None" in gradfit.verify(X, y, lambda *_: None).diagnosis


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradfit.verify(X, y, cost=lambda theta, X, y: theta**2), r"one number.*the shape \(4,\)"),
        (lambda: gradfit.sweep(X, y, [optax.constant_schedule(0.1)]), "constant rates"),
        (lambda: gradfit.fit(X, y, learning_rate=lambda step: np.ones(9)[step]), "index a jnp.array"),
        (lambda: gradfit.fit(X, y, learning_rate=lambda step: 1 if step else 2), "branch with jnp.where"),
    ],
)
def test_a_slip_gets_a_message_of_ours(call, message):
    with pytest.raises(ValueError, match=message):
        call()
