import json
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import problem, s, t

import gradfit

FRAME = pd.DataFrame({"a": np.where(t == 4, np.nan, t / 7), "kind": np.where(s < 3, "p", "q"), "y": t + np.sin(t)})
LEVELS = pd.DataFrame({"g": list("aabbcc"), "y": [9, 11, 19, 21, 29, 31]})
HERE = Path(__file__).parent


@pytest.fixture
def saved(tmp_path):
    gradfit.fit(FRAME, target="y").save(tmp_path / "model.json")
    return tmp_path / "model.json"


@pytest.mark.parametrize("options", [{}, {"l2": 1}, {"intercept": False}, {"target": ["y", "a"]}, {"dtype": "float32"}])
def test_a_saved_model_comes_back_whole(tmp_path, options):
    model = gradfit.fit(FRAME, **{"target": "y", "history": True, **options})
    model.save(tmp_path / "model.json")
    for loaded in (gradfit.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(loaded.predict(FRAME), model.predict(FRAME), strict=True)
        np.testing.assert_array_equal(loaded.history.theta, model.history.theta)
        assert loaded.summary().to_dict() == model.summary().to_dict()
        assert loaded.condition == model.condition


def test_a_version_1_file_still_opens():
    model = gradfit.load(HERE / "version-1.json")
    fresh = gradfit.fit(FRAME, target="y")
    assert (model.names, model.rows, model.rows_dropped) == (["a", "kind=q"], 99, 1)
    np.testing.assert_allclose(model.predict(FRAME, interval=0.9), fresh.predict(FRAME, interval=0.9), rtol=1e-12)
    np.testing.assert_allclose(model.stderr, fresh.stderr, rtol=1e-12)
    np.testing.assert_array_equal(model.history.theta[-1], model.theta)


def test_a_version_1_model_without_an_intercept_predicts_as_it_did():
    pickled = pickle.loads((HERE / "version-1-no-intercept.pickle").read_bytes())
    for model in (gradfit.load(HERE / "version-1-no-intercept.json"), pickled):
        assert model.names == ["g=b", "g=c"]
        np.testing.assert_allclose(model.predict(LEVELS), [0, 0, 20, 20, 30, 30])


def test_a_version_2_file_still_opens():
    model = gradfit.load(HERE / "version-2.json")
    fresh = gradfit.fit(LEVELS, intercept=False)
    assert model.names == ["g=a", "g=b", "g=c"]
    np.testing.assert_allclose(model.predict(LEVELS), [10, 10, 20, 20, 30, 30])
    np.testing.assert_allclose(model.predict(LEVELS, interval=0.9), fresh.predict(LEVELS, interval=0.9), rtol=1e-12)


def test_a_version_3_file_still_opens_and_knows_how_its_table_was_read():
    new = pd.DataFrame({"day": ["03/02/2024"], "size": ["1.150"], "pool": [None]})
    np.testing.assert_allclose(gradfit.load(HERE / "version-3.json").predict(new), [34 + 2 * 1150 + 5])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: text.replace('"rows": 99', '"rows": 98'), "checksum"),
        (lambda text: text.replace('"version": 3', '"version": 4'), "upgrade gradfit"),
        (lambda text: "[1, 2]", "not a gradfit model"),
    ],
)
def test_a_damaged_or_newer_file_gets_a_clear_error(saved, damage, message):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(ValueError, match=message):
        gradfit.load(saved)


def test_reformatting_the_json_is_not_damage(saved):
    saved.write_text(json.dumps(json.loads(saved.read_text()), indent=2, sort_keys=True))
    assert gradfit.load(saved).rows == 99


def test_a_failed_save_leaves_the_earlier_file(saved, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        gradfit.fit(*problem()).save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_a_pickled_model_holds_no_rows():
    assert len(pickle.dumps(gradfit.fit(*problem(5000)))) < 3000
