import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LassoCV
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit
from support import distance, lstsq_theta, problem

import gradfit
from gradfit.cli import main
from gradfit.data import streams
from gradfit.solve import plan

X, y = problem(features=12, condition=10, noise=1)
LABELS = np.arange(200) % 4
FRAME = pd.DataFrame({"x": X[:, 0], "g": np.where(LABELS == 0, "a", np.where(X[:, 1] > 0, "b", "c")), "y": y})


def test_the_grid_the_scores_and_the_best_model_are_those_of_lasso_cv():
    ours = gradfit.path(X, y, folds=LABELS, standardize=False)
    theirs = LassoCV(cv=PredefinedSplit(LABELS), tol=1e-14, max_iter=100_000).fit(X, y)
    np.testing.assert_allclose(ours.values, theirs.alphas_, rtol=1e-12)
    np.testing.assert_allclose(ours.scores, theirs.mse_path_.T, rtol=1e-9)
    assert ours.best_value == pytest.approx(theirs.alpha_)
    assert distance(ours.best.coef, theirs.coef_) < 1e-9
    assert not ours[0].coef.any()
    assert ours[1].coef.any()
    np.testing.assert_allclose([model.theta for model in ours[::33]], ours.theta[::33])
    assert "best" in repr(ours)
    slopes, scores = gradfit.plot.path(ours).axes
    assert len(slopes.lines) == 13
    np.testing.assert_allclose(scores.lines[0].get_ydata(), theirs.mse_path_.mean(axis=1)[::-1])


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_each_fold_is_standardized_by_its_own_training_rows(penalty):
    weights, units, values = np.linspace(0.1, 2, 200), np.geomspace(1e-3, 1e3, 12), [0.01, 0.3]
    found = gradfit.path(
        X * units, y, penalty, values, np.array(list("abcd"))[LABELS], weights=weights, standardize=True
    )
    inside = LABELS != 2
    model = gradfit.fit((X * units)[inside], y[inside], weights=weights[inside], standardize=True, **{penalty: 0.3})
    errors = (model.predict(X * units) - y)[~inside] ** 2
    assert found.folds == list("abcd")
    assert found.scores[2, 1] == pytest.approx(np.average(errors, weights=weights[~inside]), rel=1e-10)


def test_a_ridge_path_is_each_ridge_fit():
    found = gradfit.path(X, np.c_[y, -y], "l2", standardize=False)
    for at in (0, 50, 99):
        assert distance(found.theta[at, :, 0], lstsq_theta(X, y, l2=found.values[at])) < 1e-11
        assert distance(found[at].theta, found.theta[at]) < 1e-11
    assert abs(found.theta[0, 1:]).max() < 0.01
    assert distance(found.theta[-1, :, 0], lstsq_theta(X, y)) < 0.01


def test_folds_are_seeded_and_ignore_how_the_rows_come(monkeypatch):
    monkeypatch.setattr(streams, "_GROUP_VALUES", 0)
    monkeypatch.setattr(streams, "_ROWS_PER_COLUMN", 0)
    expected = gradfit.path(X, y, folds=3)
    once = iter([(X[at : at + 37], y[at : at + 37]) for at in range(0, 200, 37)])
    np.testing.assert_allclose(gradfit.path(once, folds=3).scores, expected.scores, rtol=1e-9)
    assert sorted(expected.fold_weights) == [66, 67, 67]
    assert not np.allclose(gradfit.path(X, y, folds=3, seed=1).scores, expected.scores)


def test_rows_that_are_not_compressed_give_the_same_path(monkeypatch):
    options = {"folds": 2, "l1": np.append(0, np.ones(11)), "bounds": (-1, None), "intercept": False}
    expected = gradfit.path(X, y, **options)
    monkeypatch.setattr(plan, "FACTORED_LASSO_COLUMNS", 0)
    for matrix in (X, scipy.sparse.csr_array(X)):
        found = gradfit.path(matrix, y, **options)
        np.testing.assert_allclose(found.values, expected.values)
        np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-9)
    assert np.flatnonzero(expected.theta[0]).tolist() == [1]


@pytest.mark.parametrize("options", [{}, {"bounds": (-1, None), "intercept": False}])
def test_slopes_on_the_verge_of_entering_are_exactly_zero(options):
    for seed in range(20):
        random = np.random.default_rng(seed)
        X = random.normal(size=(200, 12)) * random.lognormal(size=12) + 3 * random.normal(size=12)
        y = X @ random.normal(size=12) + random.normal(size=200)
        assert not gradfit.path(X, y, l1=np.append(0, np.ones(11)), **options).theta[0, 2:].any()


@pytest.mark.parametrize("intercept", [True, False])
def test_a_column_of_a_table_can_hold_the_labels(intercept):
    options = {"target": "y", "values": [0.01, 0.1], "intercept": intercept}
    expected = gradfit.path(FRAME, folds=LABELS, **options)
    for labels in (LABELS, np.array(list("pqrs"))[LABELS]):
        found = gradfit.path(FRAME.assign(site=labels), folds="site", **options)
        np.testing.assert_allclose(found.scores, expected.scores)
        assert found.best.names == ["x", *([] if intercept else ["g=a"]), "g=b", "g=c"]


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_the_command_cross_validates(penalty, tmp_path, capsys):
    FRAME.to_csv(file := tmp_path / "rows.csv", index=False)
    arguments = ["fit", str(file), "--target", "y", "--json", "--plot", str(tmp_path / "plot.png")]
    assert main([*arguments, f"--{penalty}", "cv", "--standardize"]) == 0
    printed, expected = (
        json.loads(capsys.readouterr().out),
        gradfit.path(FRAME, None, penalty, None, 5, target="y", standardize=True),
    )
    assert [printed[penalty], *printed["coef"].values()] == pytest.approx([expected.best_value, *expected.best.coef])
    assert printed["stderr"]["x"] is None
    assert main([*arguments, f"--{penalty}", "0.01,0,0.1", "--bounds", ":0.05"]) == 0
    assert max(json.loads(capsys.readouterr().out)["coef"].values()) <= 0.05


def test_the_score_is_r_squared_on_any_source():
    model, other = gradfit.fit(X[:100], y[:100]), (X[100:], y[100:])
    for source in (other, ([other, other],), (gradfit.compress(*other),), (scipy.sparse.csr_array(other[0]), other[1])):
        assert model.score(*source) == pytest.approx(r2_score(other[1], model.predict(other[0])))
    model, some = gradfit.fit(FRAME, target="y"), FRAME[LABELS > 0].assign(w=np.arange(150))
    assert model.score(some, weights="w") == pytest.approx(r2_score(some.y, model.predict(some), sample_weight=some.w))
    for chunks in ([some], [(some[["g", "x"]], some.y)], [(some[["g", "x"]][:70], some.y[:70]), some[70:]]):
        assert model.score(chunks) == pytest.approx(r2_score(some.y, model.predict(some)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "from 2 to"),
        ({"folds": 201}, "is empty"),
        ({"folds": LABELS, "weights": LABELS}, "fold 0 is empty"),
        ({"folds": LABELS[1:]}, "199 labels"),
        ({"folds": np.zeros(200)}, "two different labels"),
        ({"folds": "site"}, "no such column"),
        ({"values": [-1]}, "none of them negative"),
        ({"l1": 0.1}, "varies l1"),
        ({"penalty": "l0"}, "penalty must be one of"),
    ],
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gradfit.path(X, y, **options)
