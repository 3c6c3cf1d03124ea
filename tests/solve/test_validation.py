import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import problem

import gradfit
from gradfit.sklearn import Regressor

X, y = problem(rows=330, features=20, condition=20, noise=1)
TRAIN, OTHER = (X[:30], y[:30]), (X[30:], y[30:])


def half_mean_square(theta, X, y):
    return ((theta[..., :1] + theta[..., 1:] @ X.T - y) ** 2).mean(axis=-1) / 2


@pytest.mark.parametrize(
    "validation",
    [OTHER, [OTHER], gradfit.compress(*OTHER), (scipy.sparse.csr_array(OTHER[0]), OTHER[1], np.full(300, 7.0))],
    ids=["arrays", "chunks", "compressed", "sparse"],
)
def test_the_history_holds_the_unpenalised_cost_on_the_other_rows(validation):
    for options in ({}, {"method": "gd", "tol": 0, "max_steps": 5}):
        history = gradfit.fit(*TRAIN, l2=0.1, validation=validation, **options).history
        np.testing.assert_allclose(history.validation, half_mean_square(history.theta, *OTHER), rtol=1e-10)


@pytest.mark.parametrize(
    "options",
    [{}, {"learning_rate": 0.1, "batch_size": 5, "count": "batches"}, {"loss": "huber", "learning_rate": 1.0}],
)
def test_early_stopping_returns_the_best_point(options, tmp_path):
    model = gradfit.fit(*TRAIN, validation=OTHER, stop="validation", **options)
    best = model.history.validation.argmin()
    assert (model.status, model.converged) == ("validation", False)
    assert 0 < model.best_step == model.history.step[best] < model.steps
    np.testing.assert_allclose([*model.theta, model.cost], [*model.history.theta[best], model.history.cost[best]])
    assert half_mean_square(model.theta, *OTHER) < half_mean_square(gradfit.fit(*TRAIN).theta, *OTHER)
    model.save(tmp_path / "model.json")
    loaded = gradfit.load(tmp_path / "model.json")
    assert (loaded.best_step, loaded.history.validation.tolist()) == (best, model.history.validation.tolist())


def test_every_interface_stops_at_the_same_point():
    options = {"stop": "validation", "learning_rate": 1.0}
    expected = gradfit.fit(*TRAIN, validation=OTHER, **options).theta
    with jax.enable_x64(True):
        traced = jax.jit(lambda X, y: gradfit.descend(X, y, validation=OTHER, **options).theta)(*TRAIN)
        plain = gradfit.descend(*TRAIN, validation=OTHER, **options).theta
    swept = gradfit.sweep(*TRAIN, [0.5, 1.0], validation=OTHER, stop="validation")[1].theta
    for theta in (traced, plain, swept, Regressor(**options).fit(*TRAIN, validation=OTHER).model_.theta):
        np.testing.assert_allclose(theta, expected, rtol=1e-9)


def test_a_table_is_matched_by_name_and_level():
    frame = pd.DataFrame({"x": X[:, 0], "g": np.resize(list("abc"), 330), "y": y})
    other = frame[30:].query("g != 'a'")[["y", "g", "x"]]
    model = gradfit.fit(frame[:30], target="y", validation=other)
    assert model.history.validation[-1] == pytest.approx(((model.predict(other) - other.y) ** 2).mean() / 2)
    with pytest.raises(ValueError, match="validation: column 'g' has the level 'a'"):
        gradfit.fit(other, target="y", validation=frame)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": "validation"}, "needs other rows"),
        ({"validation": (X[:, :3], y)}, "validation: X and y have 3 and 1 columns"),
        ({"validation": (X, y[1:])}, "validation: X has 330 rows"),
        ({"validation": (X * np.nan, y)}, "validation: X has NaN"),
        ({"validation": OTHER, "method": "qr"}, "leave out validation"),
    ],
)
def test_bad_validation_rows_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gradfit.fit(*TRAIN, **options)


def test_the_cost_takes_compressed_data():
    theta, compressed = np.linspace(-1, 1, 21), gradfit.compress(X, y)
    with jax.enable_x64(True):
        for function in (gradfit.cost, jax.grad(gradfit.cost)):
            np.testing.assert_allclose(function(theta, compressed, l2=0.3), function(theta, X, y, l2=0.3), rtol=1e-11)
    with pytest.raises(ValueError, match="only the squared loss"):
        gradfit.cost(theta, compressed, loss="huber")
