import pickle

import numpy as np
import optax
import pytest
from support import distance, lstsq_theta, problem

import gradfit
from gradfit.data import streams

X, y = problem(features=12, condition=30)
SCHEDULE = optax.cosine_decay_schedule(0.3, 20)
RUNS = {
    **{name: {"method": name} for name in ("gd", "momentum", "nesterov", "cg", "adam", "lbfgs", "svrg")},
    "schedule": {"learning_rate": SCHEDULE, "theta0": "random"},
    "optax": {"method": optax.adamw(SCHEDULE), "batch_size": 64, "sampling": "replace"},
    "batches": {"learning_rate": SCHEDULE, "batch_size": 32, "count": "batches", "average": 5, "seed": 4},
    "svrg batches": {"method": "svrg", "batch_size": 30, "count": "batches"},
    "huber": {"loss": "huber", "method": "momentum"},
}


@pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
def test_ten_steps_and_ten_more_are_twenty(options):
    ten, twenty = (gradfit.fit(X, y, tol=0, max_steps=steps, history=True, **options) for steps in (10, 20))
    more = gradfit.fit(X, y, resume=ten)
    assert (more.steps, more.method, more.history.step.tolist()) == (20, twenty.method, list(range(21)))
    assert distance(more.history.theta, twenty.history.theta) < (1e-6 if options.get("method") == "cg" else 1e-13)
    assert gradfit.fit(X, y, resume=ten, tol=0, max_steps=10, **options).theta.tolist() == more.theta.tolist()


@pytest.mark.parametrize(("count", "steps"), [("epochs", 2), ("batches", 10), ("batches", 25)])
def test_a_stream_resumes_at_its_place(count, steps, monkeypatch):
    monkeypatch.setattr(streams, "_MODERATE_VALUES", 0)
    monkeypatch.setattr(streams, "_WINDOW_VALUES", 0)
    data, options = [(X[:90], y[:90]), (X[90:], y[90:])], {"learning_rate": SCHEDULE, "batch_size": 8, "tol": 0}
    model = gradfit.fit(data, count=count, max_steps=steps, **options)
    model = gradfit.fit(data, resume=gradfit.fit(data, resume=model))
    assert distance(model.theta, gradfit.fit(data, count=count, max_steps=3 * steps, **options).theta) < 1e-13


def test_plain_batches_go_on_with_new_rows():
    options = {"batch_size": 8, "sampling": "ordered", "method": optax.adam(0.1), "tol": 0, "max_steps": 1}
    model = gradfit.fit(X[120:], y[120:], resume=gradfit.fit(X[:120], y[:120], **options))
    assert distance(model.theta, gradfit.fit(X, y, **options).theta) < 1e-13


def test_a_run_goes_on_to_the_answer_at_a_new_rate():
    model = gradfit.fit(X, y, learning_rate=0.01, tol=0, max_steps=3)
    model = gradfit.fit(X, y, resume=model, learning_rate=1.0, tol=1e-9, max_steps=90_000)
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-8


def test_the_default_resumes_from_its_theta():
    first = gradfit.fit(X, y, tol=0, max_steps=0)
    model = gradfit.fit(X, y, resume=gradfit.fit(X, y, resume=first, tol=1e-10, max_steps=9))
    assert model.converged
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-13


def test_what_cannot_resume_says_why(tmp_path):
    model = gradfit.fit(X, y, method="gd", tol=0, max_steps=10)
    model.save(tmp_path / "model.json")
    for earlier, data, options, message in [
        (gradfit.load(tmp_path / "model.json"), (X, y), {}, "loaded from a file"),
        (pickle.loads(pickle.dumps(model)), (X, y), {}, "loaded from a file"),
        (model, (X, y), {"method": "adam"}, "keeps its method"),
        (model, (X, y), {"learning_rate": 0.1}, "keeps its learning_rate"),
        (model, (X[:100], y[:100]), {}, "only on the same ones"),
        (gradfit.fit(X, y, method="qr"), (X, y), {}, "nothing to resume"),
        ("model.json", (X, y), {}, "must be a model"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradfit.fit(*data, resume=earlier, **options)


def test_nothing_is_inherited_or_ignored_in_silence(monkeypatch):
    model = gradfit.fit(X, y, weights=np.arange(200), l2=1.0, learning_rate=0.1, tol=0, max_steps=3)
    with pytest.raises(ValueError, match="that run had weights"):
        gradfit.fit(X, y, resume=model)
    with pytest.raises(ValueError, match="keeps its l2"):
        gradfit.fit(X, y, resume=model, weights=None, l2=0.0)
    assert gradfit.fit(X, y, resume=model, weights=None).rows == 200

    monkeypatch.setattr(streams, "_MODERATE_VALUES", 0)
    monkeypatch.setattr(streams, "_WINDOW_VALUES", 0)
    model = gradfit.fit([(X[:98], y[:98])], precondition="scale", learning_rate=0.02, batch_size=8, tol=0)
    assert model.batch_size == 8  # though the last window holds two rows
    with pytest.raises(ValueError, match="only on the same ones"):
        gradfit.fit([(100 * X[:98], y[:98])], resume=model)
