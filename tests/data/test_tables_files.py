"""Text files as people save them. Each test runs on both the careful and the fast reader."""

import gzip

import numpy as np
import pytest
from data.test_tables import read

from gradfit.data.schema import Column, Schema
from gradfit.data.tables import Table, read_features, text

pytest.importorskip("polars")

ROWS = [[f"{i * 1.25 - 3}", ["NZ", "EU", "US"][i % 3], f"{i * i % 17}", f"{1000.5 + i * i}"] for i in range(40)]
HEADER = ["size", "region", "age", "price"]
X = np.array([[float(a), b == "NZ", b == "US", float(c)] for a, b, c, _ in ROWS])
Y = np.array([[float(row[3])] for row in ROWS])


def table(separator=",", end="\n", rows=ROWS, header=HEADER, cell="{}"):
    return "".join(separator.join(map(cell.format, row)) + end for row in [header, *rows] if row)


def changed(row, column, value):
    rows = [list(row) for row in ROWS]
    rows[row][column] = value
    return table(rows=rows)


CLEAN = table()


@pytest.fixture(params=["whole", "in blocks"])
def write(request, tmp_path, monkeypatch):
    if request.param == "in blocks":
        for name, size in {"SMALL_BYTES": 0, "FIRST_BYTES": 300, "BLOCK_BYTES": 100}.items():
            monkeypatch.setattr(text, name, size)

    def write(content, name="t.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


SAME = {
    "semicolons": table(";"),
    "tabs": table("\t"),
    "bars": table("|"),
    "single spaces": table(" "),
    "aligned spaces": table(" ", cell="{:>9}"),
    "numpy's header": "# " + table(" "),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": table(end="\r\n"),
    "CR": table(end="\r"),
    "mixed line ends": CLEAN.replace("5\n", "5\r\n", 9).replace("5\n", "5\r", 9),
    "no last line end": CLEAN.rstrip(),
    "quoted": table(cell='"{}"'),
    "quoted after spaces": table(", ", cell='"{}"'),
    "blank rows": "\n" + table(end="\n\n") + "  \n",
    "bare separators": table(rows=[*ROWS[:30], [""] * 4, *ROWS[30:], [""] * 4]),
    "trailing separator": table(end=",\n"),
    "trailing separator on data only": table(end=",\n").replace(",\n", "\n", 1),
    "spaces around cells": table(cell=" {} "),
    "title": "Prices, 2024\n\n" + CLEAN,
    "padded title": "Prices,,,\n,,,\nRows,40,,\n" + CLEAN,
    "comment": "# exported today\n" + CLEAN,
    "decimal commas": table(";").replace(".", ","),
    "a unit": table(rows=[[a, b, c + " kg", d] for a, b, c, d in ROWS]),
    "a unit with a digit": table(rows=[[a, b, c + " m2", d] for a, b, c, d in ROWS]),
    "a currency": table(rows=[[a, b, "EUR " + c, d] for a, b, c, d in ROWS]),
    "thousands": table(rows=[[a, b, c, f'"{float(d):,}"'] for a, b, c, d in ROWS]),
    "German thousands": table(";", rows=[[a.replace(".", ","), b, c, f"{d[0]}.{d[1:4]},5"] for a, b, c, d in ROWS]),
    "typographic minus": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_in_another_form_reads_as_the_clean_one(write, form):
    got = read(write(SAME[form]), target="price")
    assert got.schema.terms == ["size", "region=NZ", "region=US", "age"]
    assert (got.X.tolist(), got.y.tolist(), got.omissions.rows, got.omissions.columns) == (
        X.tolist(),
        Y.tolist(),
        0,
        {},
    )


@pytest.mark.parametrize("name", ["T.CSV", "a [1] *?.csv", "表 (копия).txt", "t.csv.gz", "T.CSV.GZ"])
def test_a_path_is_only_a_path(write, name):
    content = gzip.compress(CLEAN.encode()) if name.lower().endswith("gz") else CLEAN
    assert read(write(content, name), target="PRICE").X.tolist() == X.tolist()


@pytest.mark.parametrize("title", ["", "Prices\n"])
@pytest.mark.parametrize("separator", ",; ")
def test_a_file_without_a_header_keeps_its_first_row(write, title, separator):
    content = table(separator, header=None)
    got = read(write(title + (content.replace(".", ",") if separator == ";" else content)))
    assert (got.schema.terms, got.schema.targets) == (["x1", "x2=NZ", "x2=US", "x3"], ("y",))
    assert got.X.tolist() == X.tolist()


@pytest.mark.parametrize("header", [["2019", "region", "2020", "2021"], ["900.5", "kind", "901.5", "octane"]])
def test_numbers_can_be_names(write, header):
    assert read(write(table(header=header)), target=header[-1]).X.tolist() == X.tolist()


def test_the_last_of_two_columns_is_the_target_and_otherwise_the_columns_are_listed(write):
    assert read(write(",a,b\n0,1,2\n1,3,5\n")).y.tolist() == [[2], [5]]
    for options in ({}, {"target": "prise"}):
        with pytest.raises(ValueError, match="'size', 'region', 'age', 'price'"):
            Table(write(CLEAN), **options)


@pytest.mark.parametrize(("separator", "decimal"), [(",", "1.7"), (";", "1,7")])
def test_a_late_first_decimal_is_kept(tmp_path, separator, decimal):
    (path := tmp_path / "t.csv").write_text(
        table(separator, header="xy", rows=[["123", "45"]] * 50_000 + [[decimal, "1"]])
    )
    assert read(path).X[-2:, 0].tolist() == [123, 1.7]


@pytest.mark.parametrize("cell", ["", " ", "NA", "NaN", "n/a", "?"])
@pytest.mark.parametrize(("row", "column"), [(0, 0), (35, 3)])
def test_a_missing_number_leaves_its_row_out_and_says_so(write, cell, row, column):
    path = write(changed(row, column, cell))
    got = read(path, target="price")
    assert got.X.tolist() == np.delete(X, row, axis=0).tolist()
    assert (got.omissions.rows, got.omissions.cells) == (1, {HEADER[column]: 1})
    with pytest.raises(ValueError, match=f"line {row + 2}, column '{HEADER[column]}': the value is missing"):
        read(path, target="price", missing="raise")


FAULTS = {
    "line 37, column 'age': 'twelve' is not a number": changed(35, 2, "twelve"),
    "line 2, column 'size': 'about 3' is not a number": changed(0, 0, "about 3"),
    "line 37, column 'age': '1_0' is not": changed(35, 2, "1_0"),
    "line 37, column 'size': inf is not a finite": changed(35, 0, "inf"),
    "line 38, column 'age': 'x'": changed(35, 2, "x").replace(",EU,", ',"E\nU",', 1),
    "line 2, column 'size': 'm2'": table(rows=[["m2", "", "years", "EUR"], *ROWS]),
    "line 37, column 'age': '1 lb' is not written like": table(
        rows=[[a, b, c + " kg", d] for a, b, c, d in ROWS[:35]] + [["1", "EU", "1 lb", "2"]]
    ),
    "line 2, column 'b': '1,234' may have a thousands separator or a decimal mark": "b\tprice\n1,234\t5\n2,345\t6\n",
    "column 'price' is text": table(header=["size", "price", "age", "region"]),
    "line 42: '17.5' doesn't have the table's 4 cells": CLEAN + "17.5\n",
    "'Total', is a row of totals": CLEAN + ",Total,300,50000\n",
    "line 42 holds the sums of the rows above": CLEAN + f"{X[:, 0].sum()},EU,{X[:, 3].sum()},{Y.sum():.0f}\n",
    "line 37: .* 4 cells but 5": changed(35, 3, "1,2"),
    "line 41: .* 4 cells but 5": changed(39, 3, "1,2"),
    "line 32: .* 4 cells but 3": table(rows=[*ROWS[:30], ["1", "EU", "2"], *ROWS[30:]]),
    "line 37: a quotation mark": changed(35, 1, '"EU'),
    "column 'region': 'eu' is also written 'EU'": changed(35, 1, "eu"),
    "line 37: not UTF-8": changed(35, 1, "Zürich").encode("latin-1"),
    "line 1: not UTF-8": CLEAN.encode("utf-16"),
    "2 columns named 'age'": table(header=["age", "region", "age", "price"]),
    "'intercept' has the name of the constant": table(header=["intercept", *HEADER[1:]]),
    "is empty": "",
    "has no rows": table(rows=[]),
    "no complete rows.* 40 in 'price'": table(rows=[[*row[:3], "NA"] for row in ROWS]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(write, message):
    with pytest.raises(ValueError, match=message):
        read(write(FAULTS[message]), target="price")


def test_a_stray_word_in_a_first_row_is_not_a_header(write):
    with pytest.raises(ValueError, match="line 1, column 'x1': 'oops'"):
        read(write("oops,1.5\n1,2.5\n2,3.5\n3,1.5\n"))


def test_unreadable_files_are_named(write, tmp_path):
    cut = write(gzip.compress(CLEAN.encode())[:-30], "cut.csv.gz")
    for path in (cut, write(CLEAN, "t.parquet"), write(CLEAN, "t.npy"), tmp_path / "absent.csv", tmp_path):
        with pytest.raises(ValueError, match=path.name):
            read(path, target="price")


@pytest.mark.parametrize(("level", "seen"), [('"a,\n""b"""', 'a, "b"'), ('5" pipe', '5" pipe')])
def test_quotes_and_line_breaks_in_text_lose_no_row(write, level, seen):
    got = read(write(CLEAN.replace("US", level)), target="price")
    assert seen in got.schema.features[1].levels
    assert got.y.tolist() == Y.tolist()


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S", "%d/%m/%Y", "%m/%d/%y %I:%M %p", "%d.%m.%Y", "%d %b %Y"],
)
def test_dates_count_days(write, form):
    days = np.r_[np.full(30, 19724), 19730:19740]  # only the last rows tell the day from the month
    rows = [[day.strftime(form), "1"] for day in days.astype("M8[D]").tolist()]
    got = read(write(table(header=["day", "y"], rows=[*rows, ["NA", "1"]])))
    is_day_first = {"%d/%m/%Y": True, "%m/%d/%y %I:%M %p": False, "%d.%m.%Y": True}.get(form)
    assert got.schema.features == (Column("day", "date", is_day_first=is_day_first),)
    assert got.X[:, 0].tolist() == days.tolist()


def test_doubtful_dates_are_refused(write):
    with pytest.raises(ValueError, match=r"line 2, column 'day': '01/02/2024' .* can't be told apart"):
        read(write("day,y\n01/02/2024,1\n03/02/2024,2\n"))
    with pytest.raises(ValueError, match="line 42, column 'day': '24-01-15' is not a date"):
        read(write("day,y\n" + "2024-01-02,1\n" * 40 + "24-01-15,2\n"))


def test_useless_columns_are_left_out_and_late_values_are_found(write):
    rows = [[str(i), f"note {i}", "", str(i) * (i > 35), "1"] for i in range(40)]
    path = write(table(header=["", "note", "void", "late", "y"], rows=rows))
    got = read(path, target="y")
    assert (got.X[:, 0].tolist(), got.omissions.rows) == ([36, 37, 38, 39], 36)
    assert list(got.omissions.columns) == ["Unnamed: 0", "note", "void"]
    assert len(read(path, target="y", features=["note"]).schema.terms) == 39


def test_files_are_matched_by_name_and_may_bring_new_levels(write):
    first = write(table(rows=[row for row in ROWS if row[1] != "EU"]), "1.csv")
    rows = [row[::-1] for row in ROWS if row[1] == "EU"]
    second = write(table(";", header=[name.upper() for name in HEADER[::-1]], rows=rows), "2.csv")
    got = read([first, second], target="price")
    assert sorted(got.X.tolist()) == sorted(X.tolist())
    with pytest.raises(ValueError, match=r"3\.csv has columns that .*1\.csv lacks: 'more'"):
        read([first, write("size,region,age,price,more\n1,EU,2,3,4\n", "3.csv")], target="price")


def test_prediction_matches_by_name_and_keeps_every_row(write):
    schema = read(write(CLEAN), target="price").schema

    def features(content, schema=schema):
        return np.vstack(list(read_features(write(content), schema)))

    got = features("AGE,id,region,size\n1,a,US,2\n?,b,EU,3\n4,c,,5\n")
    np.testing.assert_array_equal(got, [[2, 0, 1, 1], [np.nan] * 4, [np.nan] * 4])
    assert features(table(header=None, rows=[row[:3] for row in ROWS])).tolist() == X.tolist()
    single = Schema((Column("x1"),), ("y",))
    np.testing.assert_array_equal(features("x1\n1\n\n2\n\n", single), [[1], [np.nan], [2]])
    assert features("1,5\n2,6\n", single).tolist() == features("1\n2\n", single).tolist() == [[1], [2]]
    with pytest.raises(ValueError, match=r"line 37, column 'region': .* not seen the level 'Asia'"):
        features(changed(35, 1, "Asia"))
    with pytest.raises(ValueError, match="4 columns and no header"):
        features(table(header=None))


BY_CHANCE = {
    "few rows": [0, 1, 2, 3, 4, 10],
    "doubling": [2**k for k in range(20)],
    "mostly zeros": [50, *[0] * 150, 50],
    "all zeros": [0] * 9,
    "levels that cancel": [0, 10, -10, 20, -20, 30, -30, 40, 0, 40],
}


@pytest.mark.parametrize("column", BY_CHANCE.values(), ids=BY_CHANCE)
def test_a_last_row_that_happens_to_equal_the_sums_is_data(write, column):
    path = write(table(rows=[[value, value] for value in column], header=["x", "y"]))
    assert sum(len(batch.y) for batch in Table(path)) == len(column)


def test_a_row_of_sums_with_an_empty_cell_is_left_out(write):
    path = write(CLEAN + f"{X[:, 0].sum()},,{X[:, 3].sum()},{Y.sum()}\n")
    assert sum(len(batch.y) for batch in Table(path, target="price")) == len(Y)


def test_a_tab_among_spaces_is_a_space_to_both_readers(write):
    with pytest.raises(ValueError, match=r"line 37: .* 4 cells but 3"):
        read(write(changed(35, 2, "\t").replace(",", " ")), target="price")
