"""Tables that could be misread in silence, or that need an option."""

import csv
import datetime
import decimal
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from pyarrow import parquet

import gradfit
from gradfit.cli import main

LINE = "x,y\n1,3\n2,5\n3,7\n4,9\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(text, name="t.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.mark.parametrize(("separator", "unit"), [(";", ""), ("\t", ""), (";", " €")])
@pytest.mark.parametrize("small_rows", [2, 200_000])
def test_a_point_that_may_part_thousands_needs_the_mark(separator, unit, small_rows):
    rows = [("x", "y"), *((f"{x % 400}{unit}", "0") for x in range(small_rows))]
    table = written("\n".join(map(separator.join, [*rows, (f"1.150{unit}", "0"), (f"2.300{unit}", "1")])))
    with pytest.raises(ValueError, match=f"line {small_rows + 2}, column 'x'.*set decimal"):
        gradfit.fit(table)
    small = np.arange(small_rows) % 400
    for mark, last in ((",", [1150, 2300]), (".", [1.15, 2.3])):
        expected = gradfit.fit(np.append(small, last), np.append(np.zeros(small_rows + 1), 1))
        np.testing.assert_allclose(gradfit.fit(table, decimal=mark).theta, expected.theta, rtol=1e-9)


def test_points_that_show_their_meaning_need_none():
    for text in ("x;y\n1.150;2.3\n2;4\n", "x\ty\n1.150\t2.300\n2.000\t4.000\n", "x,y\n1.150,2.300\n2,4\n"):
        np.testing.assert_allclose(gradfit.fit(written(text)).theta, [0, 2], atol=1e-12)


def test_a_model_remembers_the_mark_and_the_order_of_its_dates(capsys):
    rows = (f"{day:02}/01/2024;{day % 5},5;{day + 2 * (day % 5) + 1}\n" for day in range(1, 29))
    gradfit.fit(written("day;size;y\n" + "".join(rows)), target="y").save("m.json")
    model, new = gradfit.load("m.json"), written("day;size;y\n03/02/2024;1.150;2334\n04/02/2024;2;39\n", "new.csv")
    np.testing.assert_allclose(model.predict(new), [2334, 39])
    assert model.score(new) == pytest.approx(1)
    np.testing.assert_allclose(model.predict(written("day,size\n02/13/2024,1.5\n", "other.csv")), [47])
    assert main(["predict", "m.json", new, "--decimal", ".", "--lines", ":2"]) == 0
    assert float(capsys.readouterr().out.split()[1]) == pytest.approx(36.3)


def test_a_missing_code_is_known_however_it_is_written():
    table = written("k,y\n" + "1.0,1\n2.0,3\n-999.0,50\n" * 3)
    assert gradfit.fit(table, categorical="k", na=-999).rows == 6


def test_a_mostly_empty_column_is_left_out_unless_it_is_asked_for():
    frame = pd.DataFrame({"x": range(40), "note": ["a", "b"] * 4 + [None] * 32, "z": [1, 5, 2, 9] + [np.nan] * 36})
    frame.assign(y=2 * frame.x).to_csv("t.csv", index=False)
    for source in ("t.csv", frame.assign(y=2 * frame.x)):
        model = gradfit.fit(source, target="y")
        assert (model.rows, model.names) == (40, ["x"])
        assert "Left out column 'note': it is missing in most rows." in model.summary().notes
        assert gradfit.fit(source, target="y", features=["x", "note"]).rows == 8
    assert gradfit.fit(frame[["z", "x"]]).rows == 4


def test_a_column_that_only_begins_empty_is_kept():
    late = "".join(f"{x},{x % 7 if x > 60_000 else ''},{x % 3}\n" for x in range(130_000))
    assert gradfit.fit(written("x,late,y\n" + late), target="y").names == ["x", "late"]


def test_missing_text_may_be_a_level(capsys):
    rows = [(x if x != 3 else "NA", ["NA", "NA", "", "Gd"][x % 4], x + 5 * (x % 4 != 3)) for x in range(30)]
    table = written("x,pool,y\n" + "".join(f"{x},{pool},{y}\n" for x, pool, y in rows))
    model = gradfit.fit(table, target="y", missing="level")
    assert (model.rows, model.names, model.score(table)) == (29, ["x", "pool=NA"], pytest.approx(1))
    np.testing.assert_allclose(
        model.predict(pd.DataFrame({"x": [1, 1, None], "pool": [None, "Gd", "Gd"]})), [6, 1, np.nan]
    )
    assert main(["fit", table, "--target", "y", "--missing", "level"]) == 0
    assert "pool=NA" in capsys.readouterr().out


@pytest.mark.parametrize(
    "below",
    ["\nSource: a survey\n", "Source: a survey,\n", "\nNotes\nAll made up, really\n", ",\nSource: census, 2020\n\n"],
)
def test_notes_below_a_table_are_skipped_and_named(below):
    model = gradfit.fit(table := written("A title\n" + LINE + below))
    assert (model.rows, model.rows_dropped, len(model.predict(table))) == (4, 0, 4)
    assert re.findall("(above|below) the table", " ".join(model.summary().notes)) == ["above", "below"]


def test_a_last_row_that_is_cut_short_or_incomplete_is_no_note():
    with pytest.raises(ValueError, match=r"line 6.*with lines"):
        gradfit.fit(written(LINE + "5"))
    model = gradfit.fit(table := written("city,y\n" + "Los Altos,1\nEl Paso,2\n" * 2 + "El Paso,\n"))
    assert (model.rows_dropped, len(model.predict(table))) == (1, 5)


def test_lines_pick_one_of_two_tables_from_a_file_or_a_sheet():
    text = LINE + "\nx,z,y\n1,0,1\n2,1,4\n3,5,7\n4,1,oops\n"
    with xlsxwriter.Workbook("t.xlsx", {"strings_to_numbers": True}) as book:
        sheet = book.add_worksheet()
        for row, line in enumerate(text.splitlines()):
            sheet.write_row(row, 0, line.split(","))
    for table in (written(text), "t.xlsx"):
        with pytest.raises(ValueError, match="with lines"):
            gradfit.fit(table, target="y")
        np.testing.assert_allclose(gradfit.fit(table, lines=(None, 5)).theta, [1, 2])
        np.testing.assert_allclose(gradfit.fit(table, target="y", lines=(7, 10)).theta, [-2, 3, 0], atol=1e-12)
        with pytest.raises(ValueError, match="line 11, column 'y'"):
            gradfit.fit(table, target="y", lines=(7, None))
    assert main(["fit", "t.csv", "--lines", "1:5", "--plot", "t.png"]) == 0
    for source, lines in (("t.csv", (3, 2)), ("t.csv", 5), (pd.DataFrame(np.eye(2)), (1, 2))):
        with pytest.raises(ValueError, match=r"lines (must|applies)"):
            gradfit.fit(source, lines=lines)


def test_lines_reach_past_the_first_block():
    table = written("1,2,3\n" * 100_000 + LINE + "1,2,3\n" * 10)
    np.testing.assert_allclose(gradfit.fit(table, lines=(100_001, 100_005)).theta, [1, 2])


def test_phrases_with_numbers_are_levels():
    phrases = ["< 1 year", "1 year", *(f"{count} years" for count in range(2, 8)), "10+ years"]
    assert len(gradfit.fit(pd.DataFrame({"tenure": phrases * 3, "y": range(27)})).names) == 8


def test_a_prediction_is_advised_no_option_of_a_fit():
    model = gradfit.fit(written(LINE))
    for bad in ("x,y\n1,1\nabc,1\n2,1\n", "x,y\ninf,1\n2,1\n", "x,y\n1,1\n2 kg,1\n3,1\n"):
        for call in (model.predict, model.score):
            with pytest.raises(ValueError, match="column 'x'") as caught:
                call(written(bad))
            assert not re.search(r"\b(na|categorical|exclude|missing)\b", str(caught.value))


def test_a_damaged_parquet_page_is_refused():
    table = pa.table({"x": np.arange(1000.0), "y": np.arange(1000.0)})
    parquet.write_table(table, "t.parquet", write_page_checksum=True, compression="none", use_dictionary=False)
    damaged = bytearray(Path("t.parquet").read_bytes())
    damaged[4000] ^= 1
    Path("t.parquet").write_bytes(damaged)
    with pytest.raises(ValueError, match="can't read"):
        gradfit.fit("t.parquet")


def test_a_folder_of_parquet_parts_with_an_offset_zone_and_wide_decimals():
    zone = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
    Path("parts").mkdir()
    for part in range(2):
        days = range(2 * part, 2 * part + 2)
        times = pa.array(
            [datetime.datetime(1970, 1, 1 + day, 5, 30, tzinfo=zone) for day in days], pa.timestamp("us", "+05:30")
        )
        values = pa.array([decimal.Decimal(2 * day) + decimal.Decimal("0.5") for day in days], pa.decimal256(50, 2))
        parquet.write_table(pa.table({"t": times, "y": values}), f"parts/part-{part}.snappy.parquet")
    Path("parts/_SUCCESS").touch()
    model = gradfit.fit("parts")
    assert (model.rows, model.theta.tolist()) == (4, pytest.approx([0.5, 2]))
    Path("parts/year=2020").mkdir()
    with pytest.raises(ValueError, match="list the files"):
        gradfit.fit("parts")


def workbook(change):
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate([("x", "y"), (1, 3), (2, 5), (3, 7)]):
            sheet.write_row(row, 0, cells)
        change(book, sheet)
    return "t.xlsx"


def test_a_far_stray_cell_is_refused_at_once_but_far_formatting_is_not():
    tracemalloc.start()
    with pytest.raises(ValueError, match="such as ALM50001"):
        gradfit.fit(workbook(lambda book, sheet: sheet.write(50_000, 1_000, "oops")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e7
    bold = workbook(lambda book, sheet: sheet.write_blank(50_000, 1_000, None, book.add_format({"bold": True})))
    assert gradfit.fit(bold).rows == 3


def test_a_hidden_sheet_is_no_rival():
    def add_one(book, sheet):
        (hidden := book.add_worksheet()).write(0, 0, "lists")
        hidden.hide()

    assert gradfit.fit(workbook(add_one)).rows == 3


def test_a_name_stays_text_in_a_spreadsheet_that_splits_at_semicolons():
    table = written('"a;=1+1","b;@c"\n1,3\n2,5\n3,8\n')
    assert main(["fit", table, "--table", "summary.csv", "--save", "m.json"]) == 0
    assert main(["predict", "m.json", table, "--id", "a;=1+1", "--output", "out.csv"]) == 0
    for name in ("summary.csv", "out.csv"):
        cells = [cell for row in csv.reader(Path(name).read_text().splitlines(), delimiter=";") for cell in row]
        assert any("=1+1" in cell for cell in cells)
        assert not any(cell.startswith(("=", "@")) for cell in cells)
