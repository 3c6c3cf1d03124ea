import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import gradfit
from gradfit.cli import main

TABLE = "size,kind,=price\n1,a,3.1\n2,b,9.9\n3,a,7.2\n?,b,9\n5,b,16.1\n6,a,12.8\n7,b,20\n"
FIT = ["fit", "t.csv", "--target", "=price"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text(TABLE)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_demo_prints_three_fits_and_saves_a_figure(run):
    status, out, _ = run("demo")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines()[1:6]}
    assert (status, rows["intercept"], rows["steps"][0]) == (0, ["0.00505937", "-0.16000000", "-0.16000000"], "359")
    assert Path("gradfit-demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_course_file_needs_no_option(run, reference):
    _, out, _ = run("fit", reference / "tables/ex1data1.txt")
    assert [line.split()[:2] for line in out.splitlines()[3:5]] == [["intercept", "-3.895781"], ["x1", "1.193034"]]


def test_json_goes_to_stdout_and_messages_to_stderr(run):
    status, out, err = run(*FIT, "--json")
    result = json.loads(out)
    assert (status, result["rows"], result["rows_dropped"], result["converged"]) == (0, 6, 1, True)
    assert (list(result["coef"]), list(result["stderr"])) == (["size", "kind=b"], ["intercept", "size", "kind=b"])
    assert "1 row with missing values: 1 in 'size'" in err


@pytest.mark.parametrize("options", [[], ["--features", "size", "--l2", "1", "--method", "momentum"]])
def test_a_fit_can_be_plotted(run, options):
    assert run(*FIT, *options, "--plot", "fit.svg")[0] == 0
    assert "<svg" in Path("fit.svg").read_text()


def test_predict_writes_one_row_for_each_row(run):
    fitted = json.loads(run(*FIT, "--json", "--save", "m.json")[1])
    status, out, err = run("predict", "m.json", "t.csv", "--interval", "0.9")
    header, *rows = csv.reader(out.splitlines())
    assert (status, header, len(rows)) == (0, ["predicted_=price", "lower_=price", "upper_=price"], 7)
    assert float(rows[0][1]) < float(rows[0][0]) == fitted["intercept"] + fitted["coef"]["size"] < float(rows[0][2])
    assert (rows[3], "1 row" in err) == (["NaN"] * 3, True)
    run("predict", "m.json", "t.csv", "--interval", "0.9", "--output", "p.csv")
    assert Path("p.csv").read_text() == out


@pytest.mark.filterwarnings("default::gradfit.ConvergenceWarning")
def test_not_converging_warns_and_fails(run):
    status, _, err = run(*FIT, "--learning-rate", "0.001", "--max-steps", "5")
    assert status == 1
    assert err.startswith("gradfit: warning: not converged")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "t.csv"], "size"),
        (["fit", "t.csv", "--target", "prize"], "=price"),
        (["fit", "absent.csv"], "absent.csv"),
        (["fit"], "FILE"),
        ([*FIT, "--learning-rate", "5"], "largest stable"),
        ([*FIT, "--l2", "much"], "--l2"),
        ([*FIT, "--method", "magic"], "method must be"),
        ([*FIT, "--level", "95"], "probability"),
        ([*FIT, "--save", "t.csv"], "overwrite"),
        ([*FIT, "--plot", "no/such/folder.png"], "can't write"),
        ([*FIT, "--save", "o.png", "--plot", "o.png"], "overwrite each other"),
        ([*FIT, "--save", "o.png", "--plot", "./O.png"], "overwrite each other"),
        ([*FIT, "--save", "o.png", "--plot", "o"], "overwrite each other"),
        ([*FIT, "--save", "m.json", "--plot", "o.jpx"], "'jpx' is not supported"),
        ([*FIT, "--plot", "."], "not a regular file"),
        (["demo", "--plot", "o.jpx"], "'jpx' is not supported"),
        (["bench", "--plot", "o.jpx"], "'jpx' is not supported"),
        ([*FIT, "--save", "m.json", "--robust", "HC4"], "HC0, HC1, HC2, HC3"),
        ([*FIT, "--robust=white"], "HC0, HC1, HC2, HC3"),
        (["fit", "--robust", "absent.csv"], "absent.csv"),
        (["predict", "t.csv", "t.csv"], "not a gradfit model"),
        (["predict", "absent.json", "t.csv"], "absent.json"),
        (["verify", "--gradient", "absent.py:f"], "absent.py"),
        (["bench", "--rows", "1e14"], "won't fit in memory"),
        (["bench", "--load", "t.csv"], "can't load t.csv"),
        (["bench", "--load", "t.csv", "--save", "t.csv"], "overwrite an input"),
        (["bench", "--load", "t.csv", "--seeds", "2"], "times nothing"),
        (["bench", "--figure", "progress"], "add --plot"),
        (["bench", "--both-forms", "--no-compress"], "leave out compress"),
        ([], "COMMAND"),
    ],
)
def test_a_mistake_is_one_clear_line(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert Path("t.csv").read_text() == TABLE
    assert os.listdir() == ["t.csv"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_or_another_spelling_hides_no_clash(run, link, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    Path("old.png").write_text("old")
    link("old.png", "link.png")
    link("t.csv", "table.png")
    for arguments in (
        [*FIT, "--save", "old.png", "--plot", "link.png"],
        [*FIT, "--plot", "table"],
        ["fit", "~/t.csv", "--target", "=price", "--save", "t.csv"],
        ["fit", "--robust", "t.csv", "--target", "=price", "--save", "t.csv"],
        ["predict", "old.png", "t.csv", "--output", "link.png"],
    ):
        status, _, err = run(*arguments)
        assert (status, "would overwrite" in err) == (2, True)
    assert (Path("old.png").read_text(), Path("t.csv").read_text()) == ("old", TABLE)


@pytest.mark.parametrize("command", [FIT, ["demo"], ["bench", "--rows", "20", "--methods", "normal", "--repeats", "1"]])
def test_an_image_that_fails_halfway_leaves_the_old_one(run, command, monkeypatch):
    savefig = Figure.savefig

    def fill_the_disk(figure, *arguments, **options):
        savefig(figure, *arguments, **options, dpi=20)
        if figure.axes:
            raise OSError("no space left")

    monkeypatch.setattr(Figure, "savefig", fill_the_disk)
    Path("old.png").write_text("old")
    assert run(*command, "--plot", "old.png")[::2] == (2, "gradfit: error: no space left\n")
    assert (Path("old.png").read_bytes(), sorted(os.listdir())) == (b"old", ["old.png", "t.csv"])


def test_an_image_gets_an_extension_and_is_written_through_a_link(run):
    os.symlink("elsewhere", "o.png")
    assert run("demo", "--plot", "o")[1].endswith("Saved o.png\n")
    assert Path("elsewhere").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("t.csv", False),
        ("t.csv --robust", True),
        ("--robust t.csv", True),
        ("--robust t.csv t.csv", True),
        ("t.csv --robust HC0", "HC0"),
        ("--robust HC2 t.csv", "HC2"),
        ("--robust=HC3 t.csv", "HC3"),
    ],
)
def test_robust_takes_a_kind_or_stands_before_a_file(run, words, kind):
    status, out, _ = run("fit", *words.split(), "--target", "=price", "--json")
    model = gradfit.fit(["t.csv"] * words.count("t.csv"), target="=price")
    assert (status, json.loads(out)) == (0, model.summary(robust=kind).to_dict())


def test_verify_fails_on_a_mismatch(run):
    Path("mine.py").write_text("def gradient(theta, X, y):\n    return theta + X @ theta[1:] @ y\n")
    assert run("verify")[0] == run("verify", "t.csv", "--target", "=price", "--dtype", "float32")[0] == 0
    status, out, _ = run("verify", "--gradient", "mine.py:gradient")
    assert (status, "MISMATCH: Your gradient" in out) == (1, True)


def test_verify_takes_functions_without_data_but_not_beside_a_file(run):
    Path("mine.py").write_text("cost, gradient, start = lambda p: p @ p, lambda p: 2 * p, [1.0, 2.0]\n")
    arguments = ["--no-data", "--cost", "mine.py:cost", "--gradient", "mine.py:gradient", "--points", "mine.py:start"]
    assert run("verify", *arguments)[0] == 0
    status, _, message = run("verify", "t.csv", *arguments)
    assert (status, "name no file" in message) == (2, True)


def test_bench_reports_each_size_and_method(run):
    arguments = ["--rows", "200", "1e3", "--features", "3", "--methods", "cg", "normal", "--repeats", "1"]
    report = json.loads(run("bench", *arguments, "--json", "--plot", "scaling.png")[1])
    assert [(size["rows"], [m["error"] < 1e-8 for m in size["methods"]]) for size in report] == [
        (200, [True, True]),
        (1000, [True, True]),
    ]
    assert Path("scaling.png").exists()


def test_bench_saves_both_forms_over_seeds_and_conditions_and_shows_them_again(run):
    data = ["--rows", "200", "--features", "3", "--condition", "2", "5", "--seeds", "2"]
    status, tables, _ = run("bench", *data, "--methods", "cg", "--both-forms", "--repeats", "2", "--save", "t.json")
    assert (status, tables.count("compressed"), tables.count("all rows")) == (0, 2, 2)
    low, high = json.loads(Path("t.json").read_text())
    assert low["condition"] < high["condition"]
    assert [[len(trial["seconds"]) for trial in method["trials"]] for method in high["methods"]] == [[2, 2], [2, 2]]
    assert run("bench", "--load", "t.json", "--plot", "a.svg")[:2] == (0, tables)
    assert "condition number" in Path("a.svg").read_text("utf-8")
    run("bench", "--load", "t.json", "--plot", "b.svg", "--figure", "progress")
    assert Path("b.svg").read_text("utf-8").count("relative error") == 2


def test_help_loads_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "gradfit", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "examples:" in result.stdout
    assert "numpy" not in result.stderr
