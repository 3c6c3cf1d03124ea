"""The same values give the same model in every kind of table, and a table that can't be fitted is refused."""

import csv
import json
import time
import tracemalloc
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from data.test_hosts import scripts
from support import s, t

import gradfit
from gradfit.data import streams
from gradfit.data.tables import frames, text

LEVELS = pd.DataFrame({"g": list("aabbcc"), "y": [9, 11, 19, 21, 29, 31]})


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(streams, "_GROUP_VALUES", 1)
        monkeypatch.setattr(frames, "BATCH_VALUES", 132)
        for name, size in {"SMALL_BYTES": 0, "FIRST_BYTES": 300, "BLOCK_BYTES": 300}.items():
            monkeypatch.setattr(text, name, size)


@pytest.fixture
def stored(tmp_path):
    def stored(frame, form):
        if form == "parquet":
            frame.to_parquet(tmp_path / "t.parquet")
        elif form == "csv":
            frame.to_csv(tmp_path / "t.csv", index=False)
        elif form == "npy":
            np.save(tmp_path / "t.npy", frame.to_numpy())
        elif form in ("numpy_nullable", "pyarrow"):
            return frame.convert_dtypes(dtype_backend=form)
        else:
            return pl.from_pandas(frame) if form == "polars" else frame
        return tmp_path / f"t.{form}"

    return stored


def deficient(*data, **options):
    with pytest.warns(gradfit.RankWarning, match="least norm"):
        return gradfit.fit(*data, **options)


FRAMES = ["pandas", "numpy_nullable", "pyarrow", "polars", "parquet"]
A, B = np.float32(np.sin(t)), np.float32(np.cos(3 * t))
SINGLE = pd.DataFrame({"a": A, "b": B, "sum": A + B, "y": np.float32(A + 2 * B + np.sin(7 * t) / 10)})


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("form", [*FRAMES, "npy"])
def test_float32_columns_fit_as_the_array(stored, form):
    expected = deficient(SINGLE.to_numpy()[:, :3], SINGLE.y)
    np.testing.assert_allclose(expected.theta, [0, 0, 1, 1], atol=0.02)
    np.testing.assert_allclose(deficient(stored(SINGLE, form), target="y").theta, expected.theta, atol=1e-6)


def test_each_column_keeps_its_own_rounding_through_merges():
    fine = 1e9 + np.sin(5 * t)  # float32 could not tell these apart
    frame = SINGLE.assign(fine=fine, near=fine + np.cos(11 * t) / 1000, g=np.repeat(list("dcba"), 25))
    parts = [frame[:30], frame[30:][frame.columns[::-1]]]
    total = sum(gradfit.compress(part, target="y") for part in parts)
    for data, options in ((frame, {"target": "y"}), (parts, {"target": "y"}), (total, {})):
        with pytest.warns(gradfit.RankWarning, match="returned: 'a', 'b', 'sum'$"):
            np.testing.assert_allclose(gradfit.fit(data, **options, tol=1e-3).coef[:3], [0, 1, 1], atol=0.03)


def test_a_float32_chunk_keeps_its_rounding_beside_a_float64_one():
    X, y = SINGLE.to_numpy()[:, :3], SINGLE.y.to_numpy()
    model = deficient([(X[:90], y[:90]), (X[90:].astype(float), y[90:])])
    np.testing.assert_allclose(model.theta, deficient(X, y).theta, atol=1e-6)


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("form", [*FRAMES, "npy", "csv"])
def test_large_integers_are_refused_only_where_the_whole_column_is_crowded(stored, form):
    steps = np.arange(100)
    for large in (2**60 + steps, -(2**60) - steps, 2**60 + steps // 99):
        with pytest.raises(ValueError, match=r"column 'x1' .* subtract their minimum"):
            gradfit.fit(stored(pd.DataFrame({"x1": large, "y": steps}), form))
    spread = pd.DataFrame({"x1": 2**60 + steps * 2**29, "y": steps})  # any third of it is crowded
    assert gradfit.fit(stored(spread, form)).coef[0] == pytest.approx(2.0**-29)


def test_large_integers_are_found_among_gaps_and_in_y(stored):
    large = 2**60 + np.arange(100)
    gaps = pd.DataFrame({"x": pd.array([None, *large[1:]], "Int64"), "y": t})
    for data in [(gaps,), (stored(gaps, "csv"),), (stored(gaps, "parquet"),), (gaps[["y"]], large)]:
        with pytest.raises(ValueError, match="subtract their minimum"):
            gradfit.fit(*data)


@pytest.mark.usefixtures("pieces")
def test_without_an_intercept_a_category_keeps_all_its_levels(stored):
    parts = [LEVELS[4:], LEVELS[:2], LEVELS[2:4]]
    for data in (LEVELS, stored(LEVELS, "csv"), parts, gradfit.compress(LEVELS), sum(map(gradfit.compress, parts))):
        model = gradfit.fit(data, intercept=False)
        assert model.names == ["g=a", "g=b", "g=c"]
        np.testing.assert_allclose(model.predict(LEVELS), [10, 10, 20, 20, 30, 30])
        np.testing.assert_allclose(model.stderr[1:], 1)
    np.testing.assert_allclose(gradfit.fit(parts, intercept=False).summary(robust=True).stderr[1:], 1)
    np.testing.assert_allclose(gradfit.fit(parts, intercept=False, loss="huber").coef, [10, 20, 30])
    drawn = gradfit.plot.residuals(model, LEVELS).axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(drawn[:, 0]), [10, 10, 20, 20, 30, 30])


@pytest.mark.parametrize("options", [{}, {"method": "qr"}, {"l2": 0.1}])
def test_only_the_first_category_stands_in_for_the_intercept(options):
    g, h, y = np.where(t < 40, "a", "b"), np.where(s < 3, "p", "q"), np.sin(t) + s
    frame = pd.DataFrame({"x": t, "g": g, "h": h, "y": y})
    expected = gradfit.fit(np.c_[t, g == "a", g == "b", h == "q"], y, intercept=False, **options)
    parts = [frame[50:], frame[:50][["h", "g", "x", "y"]]]
    for data, target in ((frame, "y"), (parts, "y"), (gradfit.compress(frame, target="y"), None)):
        model = gradfit.fit(data, target=target, intercept=False, **options)
        assert model.names == ["x", "g=a", "g=b", "h=q"]
        np.testing.assert_allclose(model.theta, expected.theta)


@pytest.mark.usefixtures("pieces")
def test_a_level_of_no_weight_is_absent():
    frame = LEVELS.assign(w=[0, 0, 1, 1, 1, 1])
    parts, named = [frame[:2], frame[2:]], {"target": "y", "weights": "w"}
    total = sum(gradfit.compress(part, **named) for part in parts)
    for intercept, theta in ((True, [20, 10]), (False, [0, 20, 30])):
        for data, options in ((frame, named), (total, {}), ([(part[["g"]], part.y, part.w) for part in parts], {})):
            np.testing.assert_allclose(gradfit.fit(data, intercept=intercept, **options).theta, theta)
    model = gradfit.fit(LEVELS, weights=[1, 1, 0, 0, 1, 1])
    assert (model.names, model.rows) == (["g=c"], 4)
    gradfit.plot.fit(model, LEVELS, weights=[1, 1, 0, 0, 1, 1])


INDEXES = {
    "named": pd.Index(t**2, name="id"),
    "dates": pd.to_datetime(t**2, unit="D"),
    "multiple": pd.MultiIndex.from_arrays([t // 10, np.where(t % 2, "p", "q")], names=["decade", None]),
    "named as a column": pd.Index(t**2, name="x"),
}


@pytest.mark.parametrize("index", INDEXES)
def test_the_index_in_a_parquet_file_is_no_feature(stored, index):
    model = gradfit.fit(stored(pd.DataFrame({"x": s, "y": 1 + 2 * s}, INDEXES[index]), "parquet"))
    assert (model.names, model.targets) == (["x"], ["y"])
    np.testing.assert_allclose(model.theta, [1, 2])


def test_an_index_can_be_asked_for_by_name(stored):
    path = stored(pd.DataFrame({"x": s, "y": 3 * t**2}, INDEXES["named"]), "parquet")
    np.testing.assert_allclose(gradfit.fit(path, features="id").predict(path), 3 * t**2, atol=1e-8)


def test_sparks_timestamps_in_parquet_reach_the_year_9999(tmp_path):
    days = np.array([0, 10_000, 20_000, 2_932_896])
    frame = pd.DataFrame({"until": days.astype("datetime64[D]").astype("datetime64[us]"), "y": 5 + 2.0 * days})
    frame.to_parquet(tmp_path / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    np.testing.assert_allclose(gradfit.fit(tmp_path / "t.parquet").theta, [5, 2])


@pytest.mark.parametrize("levels", [[2, 10, 30], [0.5, 1.0, 2.0], ["a", "b", "c"], ["low", "mid", "high"]])
def test_a_categorical_column_in_a_parquet_file_is_a_category(stored, levels):
    frame = pd.DataFrame({"g": pd.Categorical([*levels[::-1], None] * 25, levels), "y": np.sin(t)})
    model, expected = gradfit.fit(path := stored(frame, "parquet")), gradfit.fit(frame)
    assert (model.names, len(model.names), model.rows) == (expected.names, 2, 75)
    np.testing.assert_allclose(model.predict(path), expected.predict(frame))


def test_too_many_columns_are_refused_before_memory_grows():
    chunk = (scipy.sparse.eye_array(1000, 2**18, format="csr"), np.ones(1000))
    codes = np.random.default_rng(0).integers(2000, size=(11, 30_000))
    frame = pd.DataFrame({f"c{at}": pd.Categorical(column) for at, column in enumerate(codes)})
    narrow = gradfit.compress(np.ones((2, 2**18)), [1, 2])
    tracemalloc.start()
    for data in [([chunk] * 20,), (iter([(chunk[0][:100], t)] * 200),), (frame, codes[0])]:
        with pytest.raises(ValueError, match="limit is 20,000"):
            gradfit.fit(*data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert (narrow + narrow).rows == 4  # few rows may have more columns


def test_a_sum_of_compressed_data_has_the_column_limit(monkeypatch):
    monkeypatch.setattr("gradfit.errors.MAX_COLUMNS", 10)
    part = gradfit.compress(np.eye(4, 20), t[:4])
    with pytest.raises(ValueError, match="20 columns are too many"):
        part + part


def test_two_terms_of_one_name_are_refused():
    frame = LEVELS.assign(**{"g=b": t[:6] ** 2})
    with pytest.raises(ValueError, match="both be named 'g=b'"):
        gradfit.fit(frame, target="y")
    with pytest.raises(ValueError, match="both be named 'g=b'"):
        gradfit.compress(frame[:2], target="y") + gradfit.compress(frame[2:], target="y")
    with pytest.raises(ValueError, match="both be named 'g=b'"):
        gradfit.fit(frame[2:], target="y", intercept=False)
    with pytest.raises(ValueError, match="both be named 'y'"):
        gradfit.fit(LEVELS[["g"]], LEVELS[["y", "y"]])


@pytest.mark.parametrize("options", [{}, {"loss": "huber"}, {"method": "gd"}])
def test_a_table_with_no_feature_left_says_so(options):
    with pytest.raises(ValueError, match=r"no column to use as a feature.*'g': its text differs"):
        gradfit.fit(LEVELS[::2], **options)
    with pytest.raises(ValueError, match="no feature is left"):
        gradfit.fit(LEVELS[:2], **options)


def test_a_null_among_arrow_dates_is_missing():
    days = pd.array([None, date(1970, 1, 2), date(1970, 1, 3), date(1970, 1, 5)], "date32[pyarrow]")
    model = gradfit.fit(pd.DataFrame({"day": days, "y": [0, 3, 5, 9]}))
    np.testing.assert_allclose(model.theta, [1, 2])
    assert model.rows_dropped == 1


@pytest.mark.parametrize("note", ["a" * 200_000, "a, b\n" * 80_000], ids=["one line", "many lines"])
@pytest.mark.parametrize("row", [0, 70])
def test_a_long_cell_is_read_and_the_csv_modules_limit_stays(stored, note, row):
    limit = csv.field_size_limit()
    frame = pd.DataFrame({"x": t, "note": [note if at == row else "n" for at in t], "y": 1 + 2 * t})
    model = gradfit.fit(stored(frame, "csv"), target="y", features="x")
    np.testing.assert_allclose([*model.theta, model.rows], [1, 2, 100])
    assert csv.field_size_limit() == limit


def test_many_targets_are_read_in_linear_time():
    def seconds(targets):
        frame = pd.DataFrame(np.ones((2, targets + 1))).add_prefix("column ")
        start = time.thread_time()
        with pytest.raises(ValueError, match="weight -1 is negative"):  # which is found once every column is read
            gradfit.fit(frame, target=frame.columns[1:], weights=[1, -1])
        return time.thread_time() - start

    assert seconds(30_000) < 4 * 30 * seconds(1_000)


@pytest.mark.processes
def test_processes_that_each_hold_some_levels_agree(tmp_path):
    body = """
frame = pd.DataFrame({"g": list("aabbcc"), "y": [9, 11, 19, 21, 29, 31]})
for intercept in (True, False):
    attempt(frame[:2] if me else frame[2:], intercept=intercept)
"""
    for _, out, _ in scripts(tmp_path, body):
        thetas = [json.loads(line[7:]) for line in out.splitlines() if line.startswith("RESULT")]
        np.testing.assert_allclose(np.concatenate(thetas), [10, 10, 20, 0, 10, 20, 30])
