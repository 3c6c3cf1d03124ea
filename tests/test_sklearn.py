import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import problem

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
