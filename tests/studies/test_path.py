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
from gradfit import routes
from gradfit.cli import main
from gradfit.data import streams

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
    monkeypatch.setattr(routes, "FACTORED_LASSO_COLUMNS", 0)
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


def unlike_columns(largest):
    rng = np.random.default_rng(0)
    columns = np.c_[largest * (3 + rng.random(200)), rng.random(200)]
    return columns, 10 * columns[:, 1] + 0.3 * rng.normal(size=200)


@pytest.mark.parametrize("standardize", [None, False])
@pytest.mark.parametrize(("penalty", "largest"), [("l1", 1e7), ("l2", 1e9)])
def test_a_chosen_grid_finds_a_small_column_beside_a_vast_one(penalty, largest, standardize):
    A, target = unlike_columns(largest)
    found = gradfit.path(A, target, penalty, folds=5, standardize=standardize)
    assert found.standardized == (standardize is None)
    assert found.best.coef[1] == pytest.approx(10, abs=0.3)
    again = gradfit.fit(A, target, standardize=found.standardized, **{penalty: found.best_value})
    assert distance(found.best.theta, again.theta) < 1e-10
    assert f"{penalty}={found.best_value!r}{', standardize=True' * found.standardized}, and" in repr(found)


def test_values_that_the_user_gives_are_in_the_users_units():
    found = gradfit.path(X, y, values=[0.1])
    assert not found.standardized
    assert distance(found.theta[0], gradfit.fit(X, y, l1=0.1).theta) < 1e-10


def test_a_chosen_grid_goes_on_while_the_score_falls():
    found = gradfit.path(*problem(features=12, condition=1000, noise=1e-4), folds=LABELS)
    assert len(found) > 100
    assert found.mean_scores.min() < 2e-8
    np.testing.assert_allclose(np.diff(np.log(found.values)), np.log(1e-3) / 99)


def ridge_inputs():
    rng = np.random.default_rng(5)
    x, wide, months = rng.uniform(1500, 5000, 300), 1000 * rng.normal(size=(40, 55)), np.arange(240)
    dates = np.c_[2000 + months // 12, 1 + months % 12, (2000 + (months + 0.5) / 12).round(4)]
    return {
        "powers": (x[:, None] ** np.arange(1, 7), np.sin(x / 500), {}),
        "wide": (wide, rng.normal(size=40), {}),
        "dates": (dates, 400 + months / 6 + rng.normal(size=240), {}),
        "ones": (np.c_[np.ones(200), X], 50 + y, {"intercept": False, "standardize": True}),
    }


@pytest.mark.parametrize("name", ridge_inputs())
def test_each_row_of_a_ridge_path_is_fits_answer(name):
    A, target, options = ridge_inputs()[name]
    found = gradfit.path(A, target, "l2", [1e-9, 1e-6, 1e-3, 1], folds=4, **options)
    for value, theta, model in zip(found.values, found.theta, found, strict=True):
        assert model.converged
        assert distance(theta, model.theta) < 1e-10
        assert distance(theta, gradfit.fit(A, target, l2=value, **options).theta) < 1e-10


def test_a_path_reads_a_stream_again_where_fit_would(monkeypatch):
    monkeypatch.setattr(streams, "_GROUP_VALUES", 0)
    A, target, _ = ridge_inputs()["powers"]
    frame = pd.DataFrame(A).add_prefix("x").assign(y=target, fold=np.arange(300) % 3)
    found = gradfit.path([frame[:150], frame[150:]], penalty="l1", values=[1e-9], folds="fold", target="y")
    assert distance(found.theta[0], gradfit.fit(A, target, l1=1e-9).theta) < 1e-10


def test_the_command_says_how_to_repeat_the_best_fit(tmp_path, capsys):
    FRAME.to_csv(file := tmp_path / "t.csv", index=False)
    assert main(["fit", str(file), "--target", "y", "--l1", "cv", "--save", str(tmp_path / "a")]) == 0
    again = " ".join(capsys.readouterr().out.split()).partition("To repeat this fit, give ")[2].split()[:3]
    assert again[2] == "--standardize."
    assert main(["fit", str(file), "--target", "y", *again[:2], "--standardize", "--save", str(tmp_path / "b")]) == 0
    assert distance(gradfit.load(tmp_path / "a").theta, gradfit.load(tmp_path / "b").theta) < 1e-10


@pytest.mark.parametrize("options", [{}, {"l2": 0.01, "intercept": False}])
def test_a_wide_path_shares_working_sets_and_gives_fits_answers(options):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, 1200)) * rng.uniform(0.5, 2, 1200)
    y = X[:, :5].sum(axis=1) + rng.standard_normal(40)
    result = gradfit.path(X, y, values=np.geomspace(3, 0.02, 25), standardize=True, **options)
    for at in (0, 7, 19, 24):
        expected = gradfit.fit(X, y, l1=result.values[at], standardize=True, **options).theta
        np.testing.assert_allclose([result.theta[at], result[at].theta], [expected] * 2, atol=1e-9)
