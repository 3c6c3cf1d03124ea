"""Frames, typed files, the reference tables, and what every source promises about its batches."""

import json
import subprocess
import sys
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import reduce
from operator import add, or_
from pathlib import Path

import numpy as np
import pytest

from gradfit.data.schema import Batch, Column
from gradfit.data.tables import Reading, Table, is_table, read_features
from gradfit.errors import MAX_LEVELS

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")


def read(source, **options):
    """All of a table's batches as one."""
    batches = list(Table(source, **options))
    schema = reduce(or_, (batch.schema for batch in batches))
    return Batch(
        np.vstack([batch.schema.recode(batch.X, schema) for batch in batches]),
        np.vstack([batch.y for batch in batches]),
        None if batches[0].weights is None else np.concatenate([batch.weights for batch in batches]),
        schema,
        reduce(add, (batch.omissions for batch in batches)),
    )


@pytest.mark.parametrize(
    "name", ["ex1data1.txt", "Advertising.csv", "Auto.csv", "winequality-red.csv", "insurance.csv"]
)
def test_real_tables_need_no_option_but_the_target(reference, name):
    expected = json.loads((reference / "tables/expected.json").read_text())[name]
    got = read(reference / "tables" / name, target=expected["target"])
    theta = np.linalg.lstsq(np.c_[np.ones(len(got.X)), got.X], got.y[:, 0])[0]
    assert dict(zip(["intercept", *got.schema.terms], theta, strict=True)) == pytest.approx(expected["coef"], rel=1e-8)
    assert (len(got.X), len(got.X) + got.omissions.rows) == (expected["rows_used"], expected["rows"])
    assert [name for name in got.omissions.columns if name != "Unnamed: 0"] == expected["dropped_columns"]


def test_only_paths_and_frames_are_tables():
    assert all(map(is_table, ["a.csv", Path("a"), ["a", Path("b")], pd.DataFrame(), pl.DataFrame()]))
    assert not any(map(is_table, [[], [1.0], [["a"]], np.ones(3), pd.Series([1]), iter("a"), None]))


def test_a_small_file_loads_no_large_library(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1,2\n")
    code = "import sys; from gradfit.data.tables import Table; list(Table('t.csv')); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert not {"jax", "pandas", "polars", "pyarrow"} & set(loaded)


TYPED = {
    "flag": [True, False, True, None],
    "count": [1, 2, 3, None],
    "money": [Decimal("1.5"), Decimal("2.5"), Decimal("0.5"), None],
    "day": [date(1970, 1, 2), date(1970, 1, 3), date(1970, 2, 1), None],
    "time": [datetime(1970, 1, 1, 12), datetime(1970, 1, 2), datetime(1970, 1, 3), None],
    "wait": [timedelta(1), timedelta(0.5), timedelta(2), None],
    "code": ["2", "1", "2", None],
    "text": ["NZ", "EU", "EU", None],
    "y": [1.0, 2.0, 3.0, 4.0],
}


@pytest.mark.parametrize("kind", ["pandas", "nullable", "arrow", "polars", "parquet"])
def test_typed_columns_read_alike_from_every_source(kind, tmp_path):
    if kind in ("polars", "parquet"):
        source = pl.DataFrame(TYPED).with_columns(
            pl.col("code").cast(pl.Categorical),
            pl.col("time").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
        )
        if kind == "parquet":
            source.write_parquet(tmp_path / "plain")
            source = (tmp_path / "plain").rename(tmp_path / "a [1]*.PARQUET")
    else:
        source = pd.DataFrame(TYPED).astype({"code": "category"})
        source["time"] = source["time"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
        if kind == "arrow":
            pytest.importorskip("pyarrow")
        if kind != "pandas":
            source = source.convert_dtypes(dtype_backend="pyarrow" if kind == "arrow" else "numpy_nullable")
    got = read(source, target="y")
    assert got.schema.terms == ["flag", "count", "money", "day", "time", "wait", "code=2", "text=NZ"]
    assert got.X.tolist() == [[1, 1, 1.5, 1, 0.5, 1, 1, 1], [0, 2, 2.5, 2, 1, 0.5, 0, 0], [1, 3, 0.5, 31, 2, 2, 1, 0]]
    assert got.omissions.cells == dict.fromkeys(list(TYPED)[:-1], 1)
    np.testing.assert_array_equal(next(read_features(source, got.schema)), [*got.X, [np.nan] * 8])


def test_an_npy_file_is_a_table_without_a_header(tmp_path):
    np.save(path := tmp_path / "t.npy", np.arange(12).reshape(4, 3))
    got = read(path)
    assert (got.schema.terms, got.y[:, 0].tolist()) == (["x1", "x2"], [2, 5, 8, 11])
    assert next(read_features(path, got.schema)).tolist() == got.X.tolist() == [[0, 1], [3, 4], [6, 7], [9, 10]]


def test_y_and_weights_follow_the_rows_that_stay():
    frame = pd.DataFrame({0: [1, np.nan, 3, 4], "w": [1, 2, 3, 4]})
    y = pd.Series([5, 6, 7, None], name="price")
    for weights in ("w", [1, 2, 3, 4]):
        got = read(frame, y=y, features=[0], weights=weights)
        assert (got.X.tolist(), got.y.tolist(), got.weights.tolist()) == ([[1], [3]], [[5], [7]], [1, 3])
        assert (got.schema.targets, got.omissions.cells) == (("price",), {"0": 1, "price": 1})
    assert read(frame, y=np.ones((4, 2))).schema.targets == ("y1", "y2")
    assert read(frame.assign(z=9), target=["z", "w"]).y.tolist() == [[9, 1], [9, 3], [9, 4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [1, 2]}, "y has 2 values, but the table has 3 rows"),
        ({"target": "y", "weights": [1] * 4}, "weights has 4 values"),
        ({"target": "y", "weights": "x"}, "row 1, column 'x': the weight -2 is negative"),
        ({"y": [1, np.inf, 2]}, "row 1, column 'y': inf is not a finite"),
        ({"y": pd.Series([1, 2, 3], [2, 1, 0])}, "index in another order"),
        ({"target": "text"}, "column 'text' is text, but a target"),
        ({"target": "y", "features": ["x", "y"]}, "'y' .* twice"),
        ({"target": "y", "y": [1, 2, 3]}, "not both"),
    ],
)
def test_a_mistaken_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        read(pd.DataFrame({"x": [1, -2, 3], "text": list("aab"), "y": [1, 2, 4]}), **options)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_column_of_lists_is_named(library):
    frame = library.DataFrame({"x": [1, 2], "tags": [[1], [2]], "y": [1, 2]})
    with pytest.raises(ValueError, match="column 'tags' can't be fitted"):
        read(frame, target="y")
    assert read(frame, target="y", features="x").X.tolist() == [[1], [2]]


@pytest.mark.parametrize(
    "levels", [["1st", "2nd", "3rd"], ["Q1", "Q2", "Q3"], ["18-24", "25-34", "35+"], ["maybe", "false", "true"]]
)
def test_text_with_digits_is_still_text(levels):
    got = read(pd.DataFrame({"c": levels * 3, "y": range(9)}))
    assert got.schema.features == (Column("c", "text", tuple(sorted(levels))),)


def test_a_level_seen_only_in_dropped_rows_is_no_term():
    assert read(pd.DataFrame({"c": list("abbcc"), "y": [None, 1, 2, 3, 4]})).schema.terms == ["c=c"]


def test_the_fitted_table_can_be_predicted_though_a_dropped_row_has_its_own_level():
    frame = pd.DataFrame({"c": list("abbcc"), "x": [None, 1, 2, 3, 4], "y": range(5)})
    got = read(frame, target="y")
    np.testing.assert_array_equal(next(read_features(frame, got.schema)), [[np.nan] * 2, *got.X])


def test_text_that_is_mostly_na_is_kept_where_that_is_a_level():
    frame = pd.DataFrame({"c": ["NA"] * 4 + ["EU", "US"], "y": range(6)})
    assert read(frame, reading=Reading(na=())).schema.terms == ["c=NA", "c=US"]


def test_a_masked_y_is_missing():
    assert read(pd.DataFrame({"x": [1, 2]}), y=np.ma.array([5, 6], mask=[True, False])).y.tolist() == [[6]]


def test_numbered_categories_match_plain_numbers_at_prediction():
    frame = pd.DataFrame({"c": [4, 6, 8], "y": [1, 2, 3]})
    got = read(frame.astype({"c": "category"}))
    assert next(read_features(frame.astype(float), got.schema)).tolist() == got.X.tolist()


def test_batches_stay_small_with_many_levels_and_too_many_are_refused():
    def frame(levels):
        return pl.DataFrame({"c": [f"level {i % levels}" for i in range(12_000)], "y": np.arange(12_000)})

    table = Table(frame(1000))
    for _ in range(2):
        sizes = [(len(batch.X), batch.X.nbytes) for batch in table]
        assert sum(rows for rows, _ in sizes) == 12_000
        assert max(size for _, size in sizes) < 2**25
    with pytest.raises(ValueError, match="column 'c': more than 2,000 levels"):
        list(Table(frame(MAX_LEVELS + 1)))


def test_rows_are_counted_across_chunks_and_a_dropped_tail_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("gradfit.data.tables.frames.BATCH_VALUES", 40)
    frame = pl.DataFrame({"x": np.arange(50.0), "y": np.r_[np.ones(25), np.full(25, np.nan)]})
    frame.write_parquet(tmp_path / "t.parquet")
    np.save(tmp_path / "t.npy", frame.to_numpy())
    for source in (frame, tmp_path / "t.parquet", tmp_path / "t.npy"):
        got = read(source, weights=np.arange(50))
        assert (got.X[:, 0].tolist(), got.weights.tolist(), got.omissions.rows) == ([*range(25)], [*range(25)], 25)
        with pytest.raises(ValueError, match="row 25, column 'y'"):
            read(source, missing="raise")


def test_batches_never_share_memory_with_the_frame():
    frame = pd.DataFrame({"x": [1.0, 2.0], "w": [1.0, 1.0], "y": [3.0, 4.0]})
    (batch,) = Table(frame, target="y", weights="w")
    assert not any(np.shares_memory(array, frame[name].to_numpy()) for array in batch[:3] for name in frame)
