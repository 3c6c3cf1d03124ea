"""The defaults beyond least squares, on public tables."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gradfit

TARGETS = {
    "Advertising.csv": "sales",
    "Auto.csv": "mpg",
    "ex1data1.txt": 1,
    "insurance.csv": "charges",
    "winequality-red.csv": "quality",
}


@pytest.fixture(params=TARGETS)
def table(request, reference):
    name, header = request.param, None if request.param.endswith("txt") else 0
    frame = pd.read_csv(reference / "tables" / name, sep=None, engine="python", header=header, na_values="?").dropna()
    frame = frame.drop(columns=["name", "Unnamed: 0"], errors="ignore").rename(columns={"Sales": "sales"})
    y = frame.pop(TARGETS[name])
    return pd.get_dummies(frame, drop_first=True).to_numpy(float), y.to_numpy(float)


@pytest.mark.filterwarnings("ignore:a whole set of slopes")
@pytest.mark.parametrize("options", [{"loss": "huber"}, {"loss": "absolute"}, {"bounds": (0, None)}], ids=str)
def test_it_converges(table, options):
    assert gradfit.fit(*table, **options).converged


@pytest.mark.parametrize(("penalty", "peer", "alphas"), [("l1", Lasso, (1e-4, 1e3)), ("l2", Ridge, (1e-3, 1e4))])
def test_a_path_scores_as_well_as_scikit_learn(table, penalty, peer, alphas):
    labels = np.arange(len(table[1])) % 5
    found = gradfit.path(*table, penalty, folds=labels)
    grid = {f"{peer.__name__.lower()}__alpha": np.geomspace(*alphas, 15)}
    scoring = {"cv": PredefinedSplit(labels), "scoring": "neg_mean_squared_error"}
    theirs = -GridSearchCV(make_pipeline(StandardScaler(), peer()), grid, **scoring).fit(*table).best_score_
    print(f"{found.scores.mean(axis=0).min() / theirs:.5f}")
    assert all(model.converged for model in found[::9])
    assert found.scores.mean(axis=0).min() < 1.01 * theirs
