import io
import subprocess
import sys

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.animation import PillowWriter
from matplotlib.figure import Figure
from PIL import Image

import gradfit
from gradfit import plot
from gradfit.example import RECIPE, X, Y
from gradfit.plot.bowl import Bowl
from gradfit.plot.points import POINTS


@pytest.fixture(scope="module")
def recipe():
    return gradfit.fit(X, Y, history=True, **RECIPE)


@pytest.fixture(scope="module")
def rates():
    return gradfit.sweep(X, Y, [0.06, 0.064, 1e6], method="gd")


def rows(count=60, features=3):
    rng = np.random.default_rng(0)
    A = rng.normal(2, 1, (count, features))
    return A, 1 + A @ np.arange(1.0, features + 1) + rng.normal(size=count), rng.uniform(0.5, 2, count)


def drawn(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return figure.axes


def points(ax):
    return np.asarray(ax.collections[0].get_offsets())


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_demo_shows_the_line_the_path_and_the_cost(recipe):
    line, bowl, cost = drawn(plot.overview(recipe, X, Y))
    assert sorted(map(tuple, points(line))) == sorted(zip(X, Y, strict=True))
    np.testing.assert_allclose(line.lines[0].get_ydata(), recipe.predict([1, 9]))
    np.testing.assert_array_equal(line.lines[1].get_ydata(), [0, 0])
    np.testing.assert_array_equal(bowl.lines[0].get_xydata(), recipe.history.theta)
    np.testing.assert_allclose(bowl.lines[-1].get_xydata(), [[-0.16, 1.07]], atol=1e-5)
    np.testing.assert_array_equal(cost.lines[0].get_ydata(), recipe.history.cost)


@pytest.mark.parametrize("loss", ["squared", "huber"])
@pytest.mark.parametrize(("parameters", "pair"), [(None, [0, 1]), (("x3", 1), [3, 1])])
def test_a_slice_of_the_bowl_is_the_cost_on_the_rows(loss, parameters, pair):
    A, y, w = rows()
    model = gradfit.fit(A, y, weights=w, l2=0.3, loss=loss, history=True)
    bowl, theta = Bowl(model, A, y, parameters, weights=w, l2=0.3, loss=loss), model.theta.copy()
    theta[pair] = bowl.grid[0][5, 40], bowl.grid[1][5, 40]
    assert bowl.heights[5, 40] == pytest.approx(float(gradfit.cost(theta, A, y, w, 0.3, loss)), rel=1e-5)
    np.testing.assert_allclose(bowl.minimum, model.theta[pair], atol=1e-4)


def test_a_bowl_other_than_the_one_descended_is_refused():
    with pytest.raises(ValueError, match="weights, l2 and loss of the fit"):
        plot.contours(gradfit.fit(X, Y, l2=1.0, history=True), X, Y)


def test_a_diverged_run_leaves_the_scale_readable(rates):
    (ax,) = drawn(plot.sweep(rates))
    assert labels(ax)[:2] == ["rate 0.06", "rate 0.064: diverged"]
    assert [line.get_linestyle() for line in ax.lines] == ["-", "--", "--"]
    assert 0.1 < ax.get_ylim()[0] < 0.43775 < 100 < ax.get_ylim()[1] < 2000
    for figure in (plot.contours(rates, X, Y), plot.surface(rates, X, Y), plot.fit(rates[2], X, Y)):
        assert np.abs(drawn(figure)[0].get_ylim()).max() < 20
    assert "diverged" in drawn(plot.overview(rates[2], X, Y))[2].get_title("right")


def test_many_rates_get_a_colour_bar():
    ax, bar = drawn(plot.sweep(gradfit.sweep(X, Y, np.geomspace(1e-3, 1, 100), method="gd", max_steps=200)))
    assert (len(ax.lines), ax.get_legend(), bar.get_ylabel()) == (100, None, "learning rate")


def test_large_data_is_sampled_evenly_but_its_bowl_is_exact():
    x = np.linspace(0, 1, 1_200_000)
    y = 3 * x + np.cos(1e4 * x)
    model = gradfit.fit(x, y, history=True)
    line, bowl, _ = plot.overview(model, zip(np.split(x, 4), np.split(y, 4), strict=True)).axes
    assert line.get_title("right") == "random 10,000 of 1,200,000 rows"
    np.testing.assert_allclose(np.histogram(points(line)[:, 0], 4, (0, 1))[0], POINTS / 4, rtol=0.1)
    np.testing.assert_allclose(bowl.lines[-1].get_xydata(), [model.theta], atol=1e-5)


def test_files_with_text_gaps_and_weights_are_read_as_the_fit_read_them(tmp_path):
    A, y, w = rows()
    frame = pd.DataFrame({"w": w, "size": A[:, 0], "y": y, "kind": np.repeat(list("cba"), 20), "unused": A[:, 1]})
    frame.loc[3, "size"], frame.loc[4, "w"] = np.nan, 0
    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    frame[:25].to_csv(files[0], index=False)
    frame[25:].to_csv(files[1], index=False)
    model = gradfit.fit(files, target="y", features=["kind", "size"], weights="w", history=True)
    fitted, residuals, _ = drawn(plot.overview(model, files, weights="w"))
    used = frame.drop([3, 4])
    np.testing.assert_allclose(np.sort(points(fitted)[:, 0]), np.sort(model.predict(used)))
    np.testing.assert_allclose(np.sort(points(residuals)[:, 1]), np.sort(used.y - model.predict(used)))
    assert fitted.get_title("right") == "1 incomplete row left out"
    with pytest.raises(ValueError, match="has not seen"):
        plot.fit(model, frame.replace("a", "z"))


def test_the_overview_suits_the_model():
    A, y, _ = rows()
    two, x = np.c_[y, -y], A[:, 0]

    def panels(model, *data):
        return [ax.get_ylabel() or ax.get_xlabel() for ax in plot.overview(model, *data).axes]

    assert panels(gradfit.fit(x, two, history=True), x, two) == ["y1", "residual", "cost", "y2", "residual"]
    assert panels(gradfit.fit(x, y, intercept=False, history=True), x, y) == ["y", "residual", "cost"]
    assert panels(gradfit.fit(A, y), scipy.sparse.csr_array(A), y) == ["observed y", "residual"]
    assert panels(gradfit.fit(A, y, history=True)) == ["slope for y", "cost"]
    assert panels(gradfit.fit(X, Y, history=True, **RECIPE | {"tol": 0, "max_steps": 1}), X, Y)[1] == "slope of x1"


def test_names_stay_plain_text():
    name, target = r"$\nope$", r"$a^{$"
    frame = pd.DataFrame({name: X, target: Y})
    model = gradfit.fit(frame, target=target, history=True)
    assert drawn(plot.overview(model, frame))[0].get_xlabel() == name
    assert drawn(plot.overview(model))[0].get_yticklabels()[0].get_text() == name
    assert labels(drawn(plot.surface({f"_{name}": model}, frame))[0]) == [f"_{name}"]


def test_an_animation_has_a_bounded_number_of_frames(recipe, tmp_path):
    plot.animate(recipe, X, Y, tmp_path / "descent.gif", frames=4)
    with Image.open(tmp_path / "descent.gif") as image:
        assert (image.format, image.n_frames) == ("GIF", 4)


def test_an_interrupted_animation_leaves_the_old_one(recipe, tmp_path, monkeypatch):
    grab_frame, path = PillowWriter.grab_frame, tmp_path / "descent.gif"

    def interrupt(writer):
        grab_frame(writer)
        raise KeyboardInterrupt

    monkeypatch.setattr(PillowWriter, "grab_frame", interrupt)
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        plot.animate(recipe, X, Y, path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


@pytest.mark.parametrize(("given", "power"), [("optimum", 1), ("minimum", 2)])
def test_linear_convergence_is_a_straight_line_beside_its_theory(given, power):
    best, model = gradfit.fit(X, Y), gradfit.fit(X, Y, learning_rate=0.06, history=True, tol=1e-5)
    answer = {"optimum": best.theta, "minimum": best.cost}[given]
    (ax,) = drawn(plot.convergence({"gd": model}, theory=True, **{given: answer}))
    assert (ax.get_xscale(), ax.get_yscale(), labels(ax)) == ("linear", "log", ["gd", "theory"])
    least = np.linalg.eigvalsh(np.vander(X, 2).T @ np.vander(X, 2) / len(X))[0]
    for line in ax.lines:
        assert line.get_ydata()[201] / line.get_ydata()[200] == pytest.approx((1 - 0.06 * least) ** power)


def test_convergence_shows_the_excess_risk_of_a_population(recipe):
    population = gradfit.synthetic(10, 1, theta=[0, 1])
    (ax,) = plot.convergence(recipe, population=population).axes
    assert ax.get_ylabel() == "excess risk"
    np.testing.assert_allclose(ax.lines[0].get_ydata(), ((recipe.history.theta - [0, 1]) ** 2).sum(axis=1) / 2)


def test_bands_show_the_median_and_the_middle_half_and_keep_text_plain():
    text = r"$\nope$"
    values = np.outer([5, 1, 2, 3, 4], [1, 10])
    (ax,) = drawn(plot.bands([1, 2], {text: values}, theory={text: [1e-9, 9]}, xlabel=text, caption=text))
    assert [list(line.get_ydata()) for line in ax.lines] == [[3, 30], [1e-9, 9]]
    assert set(map(tuple, ax.patches[0].get_xy())) == {(1, 2), (1, 4), (2, 20), (2, 40)}
    assert (labels(ax), ax.get_xlabel(), ax.texts[0].get_text()[: len(text)]) == ([text, "theory"], text, text)
    assert ax.get_ylim()[0] > 1


def test_plots_draw_on_given_axes_and_change_no_settings(recipe):
    before, figure = dict(mpl.rcParams), Figure()
    for draw, ax in zip((plot.fit, plot.residuals, plot.contours), figure.subplots(3), strict=True):
        assert draw(recipe, X, Y, ax=ax) is figure
        assert ax.has_data()
    assert plot.convergence(recipe)._repr_png_().startswith(b"\x89PNG")
    assert dict(mpl.rcParams) == before


def test_pyplot_is_never_loaded():
    code = "import sys, gradfit.plot; sys.exit('matplotlib.pyplot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: plot.convergence(gradfit.fit(X, Y)), "history=True"),
        (lambda m: plot.contours([m, gradfit.fit(X, Y)], X, Y), "history=True"),
        (lambda m: plot.convergence([]), "one or more"),
        (lambda m: plot.convergence(m, theory=True), "needs minimum, optimum or population"),
        (lambda m: plot.convergence(m, minimum=1, optimum=[0, 1]), "only one"),
        (lambda m: plot.convergence(m, optimum=[0, 1, 2]), "shaped as theta"),
        (lambda m: plot.convergence(m, population=X), "gradfit.synthetic"),
        (lambda m: plot.bands([1, 2], {"a": [[1, 2, 3]]}), "shape"),
        (lambda m: plot.bands([1], {"a": [[1]]}, theory={"b": [1]}), "no curve has"),
        (lambda m: plot.fit(m, *rows()[:2]), "the data has"),
        (lambda m: plot.fit(m, X, Y, target="z"), "target must be"),
        (lambda m: plot.fit(m, gradfit.compress(X, Y)), "need the rows"),
        (lambda m: plot.contours(m, X, Y, parameters=(1, 1)), "two different"),
        (lambda m: plot.contours(m, X, Y, l2=-1), "l2"),
        (lambda m: plot.surface(m, X, Y, ax=Figure().subplots()), "3d"),
        (lambda m: plot.animate(m, X, Y, "descent.mp4"), "gif"),
    ],
)
def test_bad_input_gets_a_clear_error(recipe, call, message):
    with pytest.raises(ValueError, match=message):
        call(recipe)
