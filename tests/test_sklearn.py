import re

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import problem

import gradfit
from gradfit.sklearn import Regressor


@pytest.mark.filterwarnings("ignore::gradfit.RankWarning", "ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_the_estimator_checks():
    results = check_estimator(Regressor(), on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] not in ("passed", "skipped")] == []
    assert len(results) > 40


def test_a_grid_search_over_a_pipeline_agrees_with_ridge():
    X, y = problem(noise=2)
    search = GridSearchCV(make_pipeline(StandardScaler(), Regressor()), {"regressor__l2": [0.05, 10]}).fit(X, y)
    ridge = make_pipeline(StandardScaler(), Ridge(search.best_params_["regressor__l2"] * len(y))).fit(X, y)
    np.testing.assert_allclose(search.predict(X), ridge.predict(X), rtol=1e-12, strict=True)


def test_it_has_every_option_of_fit_that_suits_an_estimator():
    X, y = problem()
    with pytest.raises(TypeError, match="the options are") as error:
        gradfit.fit(X, y, unknown=1)
    options = set(re.findall(r"\w+", str(error.value).partition("the options are")[2]))
    of_the_data = {
        "weights",
        "validation",
        "target",
        "features",
        "missing",
        "categorical",
        "exclude",
        "na",
        "encoding",
        "sheet",
        "lines",
        "decimal",
    }
    assert set(Regressor().get_params()) == options - of_the_data - {"resume", "distributed"}

    chosen = {"method": "momentum", "momentum": 0.3, "stop": "cost_change", "theta0": "random", "dtype": "float32"}
    model = Regressor(**chosen, history=True, device="cpu", progress=False).fit(X, y).model_
    expected = gradfit.fit(X, y, **chosen, history=True)
    np.testing.assert_array_equal(model.history.theta, expected.history.theta, strict=True)


@pytest.mark.parametrize("weights", [2.5, np.arange(200.0)], ids=["scalar", "array"])
def test_l2_is_alpha_over_the_sum_of_the_weights(weights):
    X, y = problem(noise=2)
    ours = Regressor(l2=30 / np.broadcast_to(weights, 200).sum()).fit(X, y, weights)
    np.testing.assert_allclose(ours.coef_, Ridge(30).fit(X, y, weights).coef_, rtol=1e-10)


@pytest.mark.parametrize("columns", [None, ["a", "y", "Unnamed: 0"], ["a", "b", "intercept"], ["a", "a ", ""]])
def test_pandas_rows_pair_by_position_whatever_the_names(columns):
    (X, y), weights = problem(), np.arange(200.0)
    labelled = pd.DataFrame(X, columns=columns), pd.Series(y, range(199, -1, -1)), pd.Series(weights, range(5, 205))
    np.testing.assert_allclose(Regressor().fit(*labelled).coef_, gradfit.fit(X, y, weights=weights).coef, rtol=1e-12)


def test_a_frames_names_reach_the_model_and_its_warnings():
    X, y = problem()
    frame = pd.DataFrame({"age": X[:, 0], "dose": X[:, 1], "site": 7})
    with pytest.warns(gradfit.RankWarning, match="'site'"):
        regressor = Regressor().fit(frame, y)
    assert regressor.model_.names == ["age", "dose", "site"]
    np.testing.assert_allclose(regressor.model_.predict(frame.iloc[:, ::-1]), regressor.predict(frame))
    assert regressor.fit(X, y).model_.names == ["x1", "x2", "x3"]


@pytest.mark.parametrize("container", [np.asarray, lambda X: pd.DataFrame(X, columns=["a", "b", "c"])])
def test_a_missing_value_gets_scikit_learns_refusal(container):
    X, y = problem()
    X[3, 1] = np.nan
    with pytest.raises(ValueError, match="Input X contains NaN"):
        Regressor().fit(container(X), y)


def test_float32_columns_are_collinear_to_their_own_precision():
    X, y = problem(features=2)
    a, b = X.astype(np.float32).T
    with pytest.warns(gradfit.RankWarning):
        coef = Regressor().fit(np.c_[a, b, a + b], y).coef_
    assert coef[2] == pytest.approx(coef[0] + coef[1], abs=1e-5)  # the slopes of least norm
