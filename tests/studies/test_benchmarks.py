"""`compare` over forms, seeds and time limits, its JSON, the known rates, and the figures of all these."""

import io
import itertools
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from matplotlib.figure import Figure

import gradfit
from gradfit import plot
from gradfit.studies.compare import runs
from gradfit.studies.compare.results import known_rate

DATA = gradfit.synthetic(200, 3, condition=5)


@pytest.fixture(scope="module")
def comparison():
    return gradfit.compare(DATA, methods=["gd", "qr"], both_forms=True, seeds=[4, 7, 9], repeats=2)


@pytest.fixture
def cut_off(monkeypatch):
    """On a clock that gains a second at each reading, so the limit passes with the first stretch of steps."""
    monkeypatch.setattr(runs, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    methods = {"slow": {"method": "gd", "tol": 0, "max_steps": 10**9}, "qr": "qr"}
    return gradfit.compare(DATA, methods=methods, compress=False, time_limit=1.5)


def drawn(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return figure.axes[0]


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def caption(ax):
    return ax.texts[0].get_text().replace("\n", " ")


def test_both_forms_take_the_same_steps_and_are_named(comparison):
    assert [timing.label for timing in comparison] == ["gd (compressed)", "gd (all rows)", "qr"]
    assert comparison["gd"] is comparison[0]
    for one, other in zip(comparison["gd (compressed)"].trials, comparison["gd (all rows)"].trials, strict=True):
        np.testing.assert_array_equal(one.trace.steps, other.trace.steps)
        np.testing.assert_allclose(one.trace.error, other.trace.error, atol=1e-13)
    for line, timing in zip(str(comparison).splitlines()[1:], comparison, strict=False):
        assert timing.form in line
    with pytest.raises(KeyError, match="all rows"):
        comparison["cg"]


def test_every_repeat_is_kept_and_summarised(comparison):
    timing = comparison["gd"]
    assert [(trial.seed, len(trial.seconds)) for trial in timing.trials] == [(4, 2), (7, 2), (9, 2)]
    summary = [timing.seconds, timing.quartiles[0], timing.median, timing.quartiles[1]]
    np.testing.assert_allclose(summary, np.percentile(timing.times, [0, 25, 50, 75]))
    assert timing.steps == sorted(trial.steps for trial in timing.trials)[1]


def test_a_trace_is_the_path_on_that_seeds_rows(comparison):
    trial, (X, y) = comparison["gd"].trials[1], DATA.draw(200, seed=7).arrays()
    best, history = (
        gradfit.fit(X, y),
        gradfit.fit(X, y, method="gd", precondition="none", tol=1e-8, history=True).history,
    )
    steps, seconds, error, cost, risk = trial.trace
    assert (steps[0], steps[-1], len(steps) > 30) == (0, history.step[-1], True)
    thetas = history.theta[steps]
    np.testing.assert_allclose(error, np.linalg.norm(thetas - best.theta, axis=1) / np.linalg.norm(best.theta), 1e-5)
    np.testing.assert_allclose(cost, history.cost[steps] - best.cost, atol=1e-12)
    np.testing.assert_allclose(risk, DATA.excess_risk(thetas))
    assert (np.diff(seconds) > 0).all()
    assert seconds[-1] in trial.seconds


def test_seeds_reach_the_fit_of_plain_arrays():
    trials = gradfit.compare(*DATA.arrays(), "gd", theta0="random", seeds=2, repeats=1)["gd"].trials
    assert trials[0].trace.error[0] != trials[1].trace.error[0]


def test_rows_that_do_not_fit_in_memory_are_streamed_and_said_to_be(monkeypatch):
    monkeypatch.setattr("gradfit.studies.compare.host_memory", lambda: 1000)
    assert "made during each fit" in str(gradfit.compare(DATA, methods="qr", repeats=1))


def test_a_slow_method_is_cut_off_and_shown_as_such(cut_off):
    slow, direct = cut_off
    assert (slow.label, slow.status, len(slow.times)) == ("slow (all rows)", "time_limit", 1)
    assert (direct.status, len(direct.times)) == ("converged", 3)
    assert 0 < slow.trials[0].trace.steps[-1] == slow.steps < 10**9
    assert f"> {slow.steps:,}" in str(cut_off)
    for ax in map(drawn, (plot.progress(cut_off), plot.scaling([cut_off]))):
        assert "cut off at 1.5 s" in caption(ax)
        assert [line.get_marker() for line in ax.lines].count("x") == 1
    assert gradfit.fit(*DATA.arrays(), method="gd").converged  # the limit has gone with the comparison


def test_the_default_tries_no_other_route_once_it_is_cut_off():
    X = scipy.sparse.random(5000, 700, 0.01, format="csr", random_state=0)
    (timing,) = gradfit.compare(X, np.arange(5000.0), "auto", time_limit=1e-9)
    assert (timing.label, timing.status, timing.steps) == ("auto (all rows)", "time_limit", 0)


def test_runs_that_all_diverged_still_make_a_figure():
    wild = gradfit.compare(DATA, methods={"wild": {"learning_rate": 50.0}})
    for figure in (plot.progress(wild), plot.scaling([wild])):
        assert labels(drawn(figure)) == ["wild (compressed): diverged"]


def test_the_json_holds_the_machine_and_reads_back(comparison):
    values = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))
    assert set(values["machine"]) == {"processor", "cores", "memory", "system", "versions"}
    assert values["machine"]["versions"]["numpy"] == np.__version__
    again = gradfit.Comparison.from_dict(values)
    assert (again.to_dict(), str(again)) == (values, str(comparison))
    for one, other in zip(*(plot.progress(each).axes[0].lines for each in (again, comparison)), strict=True):
        np.testing.assert_array_equal(one.get_xydata(), other.get_xydata())
    for damaged in ([], {}, values | {"machine": {}}, values | {"methods": [values["methods"][0] | {"trials": []}]}):
        with pytest.raises(ValueError, match="not a comparison"):
            gradfit.Comparison.from_dict(damaged)


@pytest.mark.parametrize("method", ["gd", "momentum", "nesterov"])
@pytest.mark.parametrize("rate", [0.02, 0.2])
def test_a_known_rate_is_the_one_that_the_steps_show(method, rate):
    X, y = DATA.arrays()
    options = {"method": method, "learning_rate": rate, "momentum": None if method == "gd" else 0.3}
    models = [gradfit.fit(X, y, tol=0, max_steps=int(work / rate), **options) for work in (100, 120)]
    early, late = (np.linalg.norm(model.theta - gradfit.fit(X, y).theta) for model in models)
    assert math.log(late / early) * rate / 20 == pytest.approx(math.log(known_rate(models[0])), rel=1e-3)


def test_conjugate_gradients_keep_within_their_bound_and_direct_methods_have_no_rate():
    X, y = gradfit.synthetic(200, 60, condition=5).arrays()
    best, model = gradfit.fit(X, y, method="qr"), gradfit.fit(X, y, method="cg", tol=0, max_steps=20)
    shrinkage = math.sqrt((model.cost - best.cost) / (np.mean(y**2) / 2 - best.cost))
    assert known_rate(model) ** 40 < shrinkage < 2 * known_rate(model) ** 20
    assert math.isnan(known_rate(best))


def test_progress_draws_theory_parallel_to_the_measurement_inside_a_subplot(comparison):
    ax = drawn(plot.progress(comparison, against="steps", theory=True, ax=Figure().subplots()))
    assert labels(ax) == ["gd (compressed)", "gd (all rows)", "qr", "theory"]
    assert (ax.get_xscale(), ax.get_yscale(), len(ax.patches)) == ("linear", "log", 3)
    assert ax.bbox.containsx(ax.get_legend().get_window_extent().x1)
    measured, theory = (np.polyfit(ax.lines[at].get_xdata(), np.log(ax.lines[at].get_ydata()), 1)[0] for at in (0, -1))
    assert measured == pytest.approx(theory, rel=0.2)
    assert "200 × 3; synthetic rows; condition 5; noise 1; tol 1e-08; no preconditioning; 3 seeds" in caption(ax)


def test_conditioning_draws_the_steps_and_those_that_theory_expects(comparison):
    ax = drawn(plot.conditioning([replace(comparison, condition=9), replace(comparison, condition=2)], theory=True))
    timing = comparison["gd"]
    assert labels(ax) == ["gd (compressed)", "gd (all rows)", "theory"]
    assert ax.lines[0].get_xydata().tolist() == [[4, timing.steps], [81, timing.steps]]
    rate = np.median([trial.known_rate for trial in timing.trials])
    assert rate ** ax.lines[2].get_ydata()[0] == pytest.approx(1e-8, abs=1e-12)


@pytest.mark.parametrize(
    ("shapes", "label", "sizes"),
    [
        ([(100, 2), (10, 2)], "rows", [10, 100]),
        ([(50, 2), (50, 8)], "features", [2, 8]),
        ([(10, 2), (100, 8)], "rows × features", [20, 800]),
        ([(10, 2), (100, 2), (10, 8), (100, 8)], "rows × features", [20, 200]),
    ],
)
def test_scaling_follows_the_size_that_varies_and_marks_unconverged_runs(comparison, shapes, label, sizes):
    ends = {"qr": ([1.0], "converged"), "gd": ([2.0], "max_steps"), "fast": ([], "diverged")}
    trial = comparison["gd"].trials[0]
    timings = [
        gradfit.Timing(name, 0, 0, [trial._replace(seconds=seconds, status=status)])
        for name, (seconds, status) in ends.items()
    ]
    ax = drawn(plot.scaling([replace(comparison, rows=m, features=n, timings=timings) for m, n in shapes]))
    assert (ax.get_xlabel(), list(ax.lines[0].get_xdata())) == (label, sizes)
    hollow = [y for line in ax.lines if line.get_markerfacecolor() == "white" for y in line.get_ydata() if y > 0]
    assert hollow == [2.0] * len(shapes)
    assert labels(ax)[2] == "fast (compressed): diverged"


def test_scaling_gives_each_kind_of_data_its_own_line(comparison):
    setups = [comparison.setup._replace(data=f"synthetic rows; condition {condition}") for condition in (1, 9)]
    ax = plot.scaling([replace(comparison, rows=rows, setup=setup) for rows in (10, 20) for setup in setups]).axes[0]
    assert labels(ax)[-2:] == ["condition 1", "condition 9"]
    assert [list(line.get_xdata()) for line in ax.lines] == [[10, 20]] * 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: gradfit.compare(DATA, seeds=0), "seeds must be"),
        (lambda c: gradfit.compare(DATA, seeds=[]), "seeds must be"),
        (lambda c: gradfit.compare(DATA, seeds=1.5), "seeds must be"),
        (lambda c: gradfit.compare(DATA, seeds=2, seed=1), "leave out seed"),
        (lambda c: gradfit.compare(DATA, time_limit=0), "time_limit must be"),
        (lambda c: gradfit.compare(DATA, methods=[]), "one or more"),
        (lambda c: gradfit.compare(DATA, methods=["gd", "newton"]), "method must be"),
        (lambda c: plot.progress([c]), "a result of gradfit.compare"),
        (lambda c: plot.progress(c, show="loss"), "show must be"),
        (lambda c: plot.progress(replace(c, setup=c.setup._replace(data="")), show="excess_risk"), "only synthetic"),
        (lambda c: plot.conditioning([c], show="seconds", theory=True), "show='steps'"),
        (lambda c: plot.conditioning([replace(c, timings=[c["qr"]])]), "show their seconds"),
    ],
)
def test_bad_input_gets_a_clear_error(comparison, call, message):
    with pytest.raises(ValueError, match=message):
        call(comparison)
