"""Tables as R, Stata, spreadsheets and statistical offices write them, through the library and the command."""

import csv
import gzip
import io
import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data.test_tables import read
from support import lstsq_theta

import gradfit
from gradfit.cli import main
from gradfit.data.tables import Reading, text

pl = pytest.importorskip("polars")

Y = np.array([3.0, 8, 4, 11, 9, 15, 12, 17])
x = [1, 2, 3, 5, 8, 13, 21, 34]
TWO, THREE = np.arange(8) % 2, np.eye(3)[np.arange(8) % 3][:, 1:]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(cells, separator=",", encoding="utf-8", others=x):
    """A file of the columns c, x and y."""
    with open("t.csv", "w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(
            [["c", "x", "y"], *zip(np.resize(cells, 8), others, Y.astype(int), strict=True)]
        )
    return "t.csv"


def command(capsys, *words):
    capsys.readouterr()
    assert main(list(words)) == 0
    return capsys.readouterr().out


RENTS = [850, 1150, 920, 1480, 990, 1310, 760, 2005]
DAYS = [date(2021, 1, 4) + timedelta(40 * (at // 3)) for at in range(8)]
COLUMNS = {  # how the file is written, the options, and what the column means
    "basic ISO dates": (([f"{day:%Y%m%d}T000000" for day in DAYS],), {}, [day.toordinal() for day in DAYS]),
    "levels with digits": ((["2WD", "4WD", "AWD"],), {}, THREE),
    "levels with a unit": ((["36 months", "60 months"],), {}, TWO),
    "times with dots": ((["08.00.00", "09.00.00", "10.00.00"],), {}, THREE),
    "per cent": ((["7.5%", "11.2%"],), {}, np.resize([7.5, 11.2], 8)),
    "dollars": (([f"${rent:,}" for rent in RENTS],), {}, RENTS),
    "thousands between tabs": (([f"{rent:,}" for rent in RENTS], "\t"), {}, RENTS),
    "German thousands": (
        ([f"{rent:,}".replace(",", ".") for rent in RENTS], ";", "utf-8", [f"{v},0" for v in x]),
        {},
        RENTS,
    ),
    "Windows text": ((["Bern", "Zürich"], ",", "cp1252"), {"encoding": "cp1252"}, TWO),
    "UTF-16": ((["Bern", "Zürich"], "\t", "utf-16"), {"encoding": "utf-16"}, TWO),
    "codes as levels": ((["2", "10", "rotary"],), {"categorical": "c"}, THREE),
    "NA as a level": ((["EU", "NA"],), {"na": "none"}, TWO),
}


@pytest.mark.parametrize("case", COLUMNS)
def test_a_column_is_fitted_and_predicted_as_it_is_meant(case, capsys):
    how, options, meaning = COLUMNS[case]
    path, design = written(*how), np.c_[meaning, x]
    expected = lstsq_theta(design, Y)
    model = gradfit.fit(path, target="y", **options)
    np.testing.assert_allclose(model.coef, expected[1:], rtol=1e-8)
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    printed = json.loads(command(capsys, "fit", path, "--target", "y", "--json", "--save", "m.json", *words))
    assert list(printed["coef"].values()) == pytest.approx(expected[1:])
    predicted = command(capsys, "predict", "m.json", path, *(words if "encoding" in options else ())).split()[1:]
    np.testing.assert_allclose(np.float64(predicted), expected[0] + design @ expected[1:], rtol=1e-6)
    assert model.score(path, encoding=options.get("encoding")) == pytest.approx(model.r_squared)
    assert gradfit.plot.residuals(model, path).axes


@pytest.mark.parametrize("word", ["NA", "NaN", "NULL", "#N/A", ".", "..", "#DIV/0!"])
def test_a_word_for_nothing_is_missing_among_numbers_and_levels(word):
    for cells, meaning in ((list("fmfmfmf"), TWO[:7]), (RENTS[:7], RENTS[:7])):
        model = gradfit.fit(written([*cells, word]), target="y")
        np.testing.assert_allclose(model.theta, lstsq_theta(np.c_[meaning, x[:7]], Y[:7]))
        assert np.isnan(model.predict("t.csv")).tolist() == [False] * 7 + [True]
        assert str(model.summary()).startswith("Missing cells cost 12% of the rows, most of all in 'c' (1).")


def test_na_may_name_a_number_and_is_remembered():
    frame = pd.DataFrame({"x": [*x[:7], -999.0], "y": Y})
    gradfit.fit(frame, na=[-999]).save("m.json")
    assert (gradfit.load("m.json").rows, np.isnan(gradfit.load("m.json").predict(frame)[-1])) == (7, True)


def test_a_model_of_the_first_release_keeps_its_na_level():
    model = gradfit.load(Path(__file__).parent.parent / "model/version-1-na-level.json")
    np.testing.assert_allclose(model.predict(pd.DataFrame({"region": ["EU", "NA", "NULL"]})), [2, 12, np.nan])


@pytest.mark.parametrize(
    "cells", [[1, 2, 3, 4, 2, "rotary", 3, 1], ["A/5 111", 4021, 4377, 5120, "PC 77", 6001, 7002, 7003]]
)
def test_mixed_cells_are_never_a_silent_category_and_the_message_offers_a_way(cells):
    with pytest.raises(ValueError, match=r"column 'c'.*categorical.*exclude"):
        gradfit.fit(written(cells), target="y")
    assert gradfit.fit("t.csv", exclude="c").names == ["x"]


@pytest.mark.parametrize(
    ("levels", "terms"), [(["low", "mid", "high"], ["c=mid", "c=high"]), ([2, 10, 30], ["c=10", "c=30"])]
)
def test_a_declared_order_is_kept_and_the_reference_is_named(levels, terms):
    cells = np.resize(levels[::-1], 8).tolist()
    enum = pl.Series([*map(str, cells)], dtype=pl.Enum([*map(str, levels)]))
    for frame in (pd.DataFrame({"c": pd.Categorical(cells, levels), "y": Y}), pl.DataFrame({"c": enum, "y": Y})):
        model = gradfit.fit([frame[:2], frame[2:]])
        assert model.names == terms
        assert f"Reference levels: c={levels[0]}." in str(model.summary())


def test_the_summary_names_a_unit_and_a_column_of_one_level():
    assert "Read column 'c' as the numbers shown, in '%'." in str(
        gradfit.fit(written(["7%", "9%"]), target="y").summary()
    )
    model = gradfit.fit(written(["only"]), target="y")
    assert "Left out column 'c': it has only one level, 'only'." in str(model.summary())
    assert np.isfinite(model.predict(pd.DataFrame({"x": [1]})))


def test_a_tab_among_spaces_and_the_row_names_of_r():
    Path("t.data").write_text("".join(f'{a}.0   {b:.0f}.\t"car {a}"\n' for a, b in zip(x, Y, strict=True)))
    Path("r.txt").write_text('"x" "y"\n' + "".join(f'"{at + 1}" {x[at]} {Y[at]}\n' for at in range(8)))
    for model in (gradfit.fit("t.data", target="x2"), gradfit.fit("r.txt")):
        np.testing.assert_allclose(model.theta, lstsq_theta(np.c_[x], Y))


def test_other_encodings_are_offered_and_never_guessed():
    with pytest.raises(ValueError, match="not UTF-8 text; give its encoding"):
        gradfit.fit(written(["Zürich", "Bern"], encoding="cp1252"), target="y")
    with pytest.raises(ValueError, match="encoding 'klingon' is not known"):
        gradfit.fit("t.csv", target="y", encoding="klingon")


def test_a_workbook_is_read_by_its_sheet():
    frame = pd.DataFrame({"day": DAYS, "g": np.resize(["a", "b"], 8), "y": [*Y[:7], "oops"]})
    with pd.ExcelWriter("book.xlsx") as book:
        frame[:7].to_excel(book, sheet_name="Rows", index=False, startrow=2, startcol=1)
        frame.to_excel(book, sheet_name="Draft", index=False, startrow=2)
    expected = gradfit.fit(frame[:7].astype({"y": float}), target="y").theta
    np.testing.assert_allclose(gradfit.fit("book.xlsx", target="y", sheet="rows").theta, expected)
    with pytest.raises(ValueError, match="several sheets; set sheet to one of 'Rows', 'Draft'"):
        gradfit.fit("book.xlsx", target="y")
    with pytest.raises(ValueError, match="line 11, column 'y': 'oops'"):
        gradfit.fit("book.xlsx", target="y", sheet=1)


def test_unseen_levels_and_an_id_column(capsys):
    model = gradfit.fit(written(["a", "b"]), target="y")
    model.save("m.json")
    Path("new.csv").write_text('id,c,x\n007,a,2\n=cmd(),z,3\n"-5",b,4\n')
    with pytest.raises(ValueError, match="Set unseen to 'nan'"):
        model.predict("new.csv")
    expected = model.predict("new.csv", unseen="nan")
    assert np.isnan(expected).tolist() == [False, True, False]
    out = command(capsys, "predict", "m.json", "new.csv", "--unseen", "nan", "--id", "id")
    header, *rows = csv.reader(io.StringIO(out))
    assert (header, [row[0] for row in rows]) == (["id", "predicted_y"], ["007", "'=cmd()", "-5"])
    np.testing.assert_allclose([float(row[1]) for row in rows], expected)


def test_the_regression_table_is_a_frame_and_a_safe_csv(capsys):
    pd.DataFrame({"=HYPERLINK(1)": x, "y": Y}).to_csv("t.csv", index=False)
    summary = gradfit.fit("t.csv").summary()
    frame = summary.to_frame()
    assert (frame.term.tolist(), frame.stderr.tolist()) == (["intercept", "=HYPERLINK(1)"], summary.stderr.tolist())
    command(capsys, "fit", "t.csv", "--table", "table.csv")
    pd.testing.assert_frame_equal(pd.read_csv("table.csv"), frame.assign(term=["intercept", "'=HYPERLINK(1)"]))


@pytest.mark.parametrize("seed", range(25))
def test_a_random_table_reads_back_from_every_form_through_both_readers(seed, monkeypatch):
    rng, rows = np.random.default_rng(seed), 40
    numbers, codes = (
        (rng.standard_normal((rows, 2)) * 10.0 ** rng.integers(0, 7, 2)).round(2),
        rng.permutation(rows) % 3,
    )
    levels, days = np.array(["Genève", 'big "one"', "far, away"]), rng.integers(0, 20_000, rows)
    frame = pd.DataFrame({"n": numbers[:, 0], "g": levels[codes], "d": days.astype("M8[D]"), "y": numbers[:, 1]})
    gaps = rng.random((rows, 4)) < 0.04
    frame, is_kept = frame.mask(gaps), ~gaps.any(axis=1)
    expected = np.c_[numbers[:, 0], codes == 1, codes == 2, days, numbers[:, 1]][is_kept]

    separator, encoding = rng.choice(list(",;\t|")), rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    marks = str.maketrans(",.", ".,") if separator != "," and rng.random() < 0.5 else {}
    form = rng.choice(["{:.2f}", "{:,.2f}", "${:,.2f}", "{:.2f} %", "{:.2f} kg"])
    content = frame.assign(n=frame.n.map(lambda value: form.format(value).translate(marks), na_action="ignore")).to_csv(
        sep=separator,
        decimal="," if marks else ".",
        index=False,
        na_rep=rng.choice(["", "NA", "#N/A", "NULL"]),
        date_format=str(rng.choice(["%Y-%m-%d", "%Y%m%dT%H%M%S", "%d.%m.%Y", "%d %b %Y"])),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    )
    Path("t.csv").write_bytes(content.encode(encoding))
    Path("t.csv.gz").write_bytes(gzip.compress(content.encode(encoding)))
    frame.to_parquet("t.parquet")
    frame.to_excel("t.xlsx", index=False)
    reading = Reading(encoding=None if encoding.startswith("utf-8") else encoding)
    for small_bytes in (text.SMALL_BYTES, 0):
        monkeypatch.setattr(text, "SMALL_BYTES", small_bytes)
        for source in ("t.csv", "t.csv.gz", "t.xlsx", "t.parquet", frame, pl.from_pandas(frame)):
            got = read(source, target="y", reading=reading)
            np.testing.assert_allclose(np.c_[got.X, got.y], expected, rtol=1e-14, err_msg=content)
