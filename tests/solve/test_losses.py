"""Huber, quantile and the user's own losses: in any units, exact, and over streams."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from sklearn.linear_model import HuberRegressor
from support import distance, problem

import gradfit
from gradfit.cli import main
from gradfit.data import streams
from gradfit.sklearn import Regressor
from gradfit.solve.robust import band

X, CLEAN = problem(rows=240, features=4, noise=0)
NOISE = np.random.default_rng(1).standard_t(2, 240)
y = CLEAN + NOISE
WEIGHTS = np.linspace(0, 2, 240)


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(streams, "_GROUP_VALUES", 0)


def chunks(*arrays, size=100):
    return [tuple(values[at : at + size] for values in arrays) for at in range(0, len(arrays[0]), size)]


def programme(X, y, q, weights=None):
    """The least cost, and the dual of the linear programme's constraints, which is θ."""
    shares = (np.ones(len(y)) if weights is None else weights) / (len(y) if weights is None else weights.sum())
    design = np.c_[np.ones(len(y)), X]
    limits = np.c_[(q - 1) * shares, q * shares] * len(y)
    found = scipy.optimize.linprog(-y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=limits, method="highs-ds")
    return -found.fun / len(y), -found.eqlin.marginals


def huber_imbalance(model, X, y):
    """Of the optimality conditions in θ and in σ."""
    slopes = ((model.predict(X) - y) / model.scale).clip(-1.35, 1.35)
    return max(
        abs(slopes @ ((X - X.mean(axis=0)) / X.std(axis=0))).max() / len(y), abs(slopes.mean()), abs(slopes.var() - 1)
    )


@pytest.mark.parametrize("l2", [0, 0.05])
def test_huber_is_scikit_learns(l2):
    ours = Regressor(loss="huber", l2=l2).fit(X, y, WEIGHTS).model_
    theirs = HuberRegressor(alpha=l2 * WEIGHTS.sum(), tol=1e-12, max_iter=1_000).fit(X, y, WEIGHTS)
    assert distance([*ours.theta, ours.scale], np.r_[theirs.intercept_, theirs.coef_, theirs.scale_]) < 1e-4
    assert ours.converged
    with jax.enable_x64(True):
        assert ours.cost == pytest.approx(float(gradfit.cost(ours.theta, X, y, WEIGHTS, l2, "huber")), rel=1e-12)


@pytest.mark.parametrize("loss", ["huber", "absolute", gradfit.quantile(0.9)], ids=str)
def test_rescaling_or_shifting_y_rescales_or_shifts_the_answer(loss):
    target = (y * 1024).round() / 1024  # so that adding 1e12 rounds nothing
    plain = gradfit.fit(X, target, loss=loss)
    for factor in (1e-9, 1e9):
        assert distance(gradfit.fit(X, factor * target, loss=loss).theta / factor, plain.theta) < 1e-9
    shifted = gradfit.fit(X + 1e4, target + 1e12, loss=loss)
    assert distance(shifted.coef, plain.coef) < 1e-9
    perfect = gradfit.fit(X, CLEAN, loss=loss)
    assert distance(perfect.predict(X), CLEAN) < 1e-12
    assert perfect.scale in (None, pytest.approx(0, abs=1e-12))


def test_huber_is_the_median_fit_when_most_rows_are_exact():
    model = gradfit.fit(X, CLEAN + NOISE * (np.arange(240) % 5 == 0), loss="huber")
    assert distance(model.predict(X), CLEAN) < 1e-10
    assert model.scale < 1e-12


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("ex1data1.txt", None),
        ("Advertising.csv", "sales"),
        ("Auto.csv", "mpg"),
        ("winequality-red.csv", "quality"),
        ("insurance.csv", "charges"),
    ],
)
def test_every_reference_table_converges(reference, name, target):
    for loss in ("huber", "absolute"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", gradfit.RankWarning)
            assert gradfit.fit(reference / "tables" / name, target=target, loss=loss).converged


def test_descend_has_hubers_answer_and_its_derivatives():
    def fitted(y):
        result = gradfit.descend(X, y, loss="huber")
        return jnp.append(result.theta, result.scale)

    model = gradfit.fit(X, 1e6 * y + 1e9, loss="huber")
    with jax.enable_x64(True):
        found, slope = jax.jit(lambda y: jax.jvp(fitted, (y,), (y - 1e9,)))(1e6 * y + 1e9)
    assert distance(found[1:], np.append(model.coef, model.scale)) < 1e-9
    assert distance(slope, np.asarray(found) - np.eye(6)[0] * 1e9) < 1e-8  # since the answer scales with y


@pytest.mark.parametrize("options", [{"method": "momentum"}, {"method": "sgd"}, {"method": "lbfgs"}], ids=str)
def test_a_named_method_estimates_the_same_scale(options):
    model = gradfit.fit(X, 1e5 * y, loss="huber", **options)
    assert huber_imbalance(model, X, 1e5 * y) < 1e-8


@pytest.mark.parametrize("q", [0.02, 0.5, 0.9])
def test_a_quantile_fit_is_the_linear_programmes(q):
    cost, theta = programme(X, y, q, WEIGHTS)
    model = gradfit.fit(X, y, weights=WEIGHTS, loss=gradfit.quantile(q))
    assert (model.method, model.converged, model.cost) == ("interior point", True, pytest.approx(cost, rel=1e-10))
    assert distance(model.theta, theta) < 1e-10


def test_descend_fits_a_quantile_with_a_ridge():
    model = gradfit.fit(X, np.c_[y, 100 * y], loss="absolute", l2=0.1)
    with jax.enable_x64(True):
        result = gradfit.descend(X, np.c_[y, 100 * y], loss="absolute", l2=0.1)
    assert distance(result.theta[1:], model.coef) < 1e-9  # the second intercept is a median of an even count
    assert float(result.cost) == pytest.approx(model.cost, rel=1e-12)
    residuals, design = model.predict(X)[:, 0] - y, np.c_[np.ones(240), X]
    is_exact = abs(residuals) < 1e-9
    rest = design[~is_exact].T @ np.sign(residuals[~is_exact]) + 240 * 0.1 * np.append(0, model.coef[:, 0])
    duals = np.linalg.lstsq(design[is_exact].T, -rest)[0]
    assert abs(duals).max() <= 1
    assert abs(design[is_exact].T @ duals + rest).max() < 1e-7


def awkward(kind, rows):
    rng = np.random.default_rng(0)
    groups = np.eye(4)[rng.choice(4, rows, p=[0.6, 0.3, 0.0995, 0.0005] if rows > 1_000 else None)][:, 1:]
    x = rng.standard_normal(rows)
    if kind == "counts":
        return np.c_[groups, x.round()], rng.poisson(2 + groups[:, 0]).astype(float)
    if kind == "mostly zeros":
        return np.c_[groups, x], rng.standard_normal(rows) * (rng.random(rows) < 0.2)
    return np.c_[groups, x], np.exp(x) * rng.standard_cauchy(rows) + groups[:, 2]


@pytest.mark.parametrize("rows", [60, 12_000])
@pytest.mark.parametrize("kind", ["counts", "mostly zeros", "uneven noise"])
@pytest.mark.filterwarnings("ignore:a whole set of slopes")
def test_ties_and_rare_levels_reach_the_least_cost(kind, rows):
    A, target = awkward(kind, rows)
    for q in (0.5, 0.75):
        model = gradfit.fit(A, target, loss=gradfit.quantile(q))
        assert (model.converged, model.cost) == (True, pytest.approx(programme(A, target, q)[0], rel=1e-10))


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize("kind", ["counts", "mostly zeros", "uneven noise"])
@pytest.mark.filterwarnings("ignore:a whole set of slopes")
def test_a_band_too_large_for_memory_is_thinned_on_the_way(kind, monkeypatch):
    A, target = awkward(kind, 40_000)
    expected = gradfit.fit(A, target, loss="absolute")
    monkeypatch.setattr(band, "_BAND_VALUES", 0)
    model = gradfit.fit(chunks(A, target, size=7_000), loss="absolute")
    assert (model.converged, model.cost) == (True, pytest.approx(expected.cost, rel=1e-10))


def tukey(residual):
    return 1 - (1 - jnp.minimum((residual / 5e6) ** 2, 1)) ** 3


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize(
    "loss", ["huber", gradfit.huber(1e6), gradfit.quantile(0.3), tukey], ids=["huber", "fixed", "quantile", "tukey"]
)
def test_a_stream_is_not_loaded_and_gives_the_fit_of_its_arrays(loss, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LOADED_BYTES", 0)
    target = 1e6 * y + 1e12
    expected, model = (
        gradfit.fit(X, target, weights=WEIGHTS, loss=loss),
        gradfit.fit(chunks(X, target, WEIGHTS), loss=loss),
    )
    assert (model.converged, expected.converged) == (True, True)
    assert distance(model.coef, expected.coef) < 1e-9
    with pytest.raises(ValueError, match="read only once"):
        gradfit.fit(iter(chunks(X, target)), loss=loss)


@pytest.mark.usefixtures("streamed")
def test_a_loss_with_a_corner_is_told_so():
    for data in ((X, y), (chunks(X, y),)):
        with pytest.warns(gradfit.ConvergenceWarning, match="if it has a corner, use 'absolute'"):
            assert gradfit.fit(*data, loss=jnp.abs).status == "stalled"


@pytest.mark.parametrize("loss", ["huber", "absolute"])
def test_sparse_rows_and_no_intercept(loss):
    holed = np.where(abs(X) > 0.3, X, 0)
    dense, sparse = (gradfit.fit(A, y, loss=loss, intercept=False) for A in (holed, scipy.sparse.csr_array(holed)))
    assert dense.intercept == 0
    assert distance(sparse.theta, dense.theta) < 1e-9


def test_the_command_takes_each_loss(tmp_path):
    pd.DataFrame({"x": X[:, 0], "y": 1e5 * y}).to_csv(file := tmp_path / "dollars.csv", index=False)
    for words, loss in (
        ("--loss huber", "huber"),
        ("--loss huber --threshold 1e5", gradfit.huber(1e5)),
        ("--quantile 0.9", gradfit.quantile(0.9)),
    ):
        assert (
            main(
                [
                    "fit",
                    str(file),
                    *words.split(),
                    "--save",
                    str(tmp_path / "m.json"),
                    "--plot",
                    str(tmp_path / "m.png"),
                ]
            )
            == 0
        )
        saved, expected = gradfit.load(tmp_path / "m.json"), gradfit.fit(X[:, 0], 1e5 * y, loss=loss)
        assert [*saved.theta, saved.scale] == pytest.approx([*expected.theta, expected.scale])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gradfit.quantile(1), "between 0 and 1"),
        (lambda: gradfit.huber(0), "a positive number"),
        (lambda: gradfit.fit(X, y, loss="absolute", bounds=(0, 1)), "need a smooth loss"),
        (lambda: gradfit.fit(X, y, loss="absolute", l1=0.1, method="gd"), "need a smooth loss"),
    ],
)
def test_a_bad_loss_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("loss", ["huber", gradfit.huber(1)], ids=str)
def test_huber_converges_on_a_large_offset_and_on_epoch_milliseconds(loss):
    t = np.arange(100.0)
    for offset, rest in ((1e8, 3 * np.sin(t)), (1.7e12, 6e4 * t + (3 * np.sin(t)).round())):
        assert distance(gradfit.fit(t, offset + rest, loss=loss).coef, gradfit.fit(t, rest, loss=loss).coef) < 1e-5


@pytest.mark.parametrize("seed", [3, 6, 8, 11])
def test_very_uneven_weights_reach_the_least_cost(seed):
    A, target = problem(rows=60, features=4, noise=1, seed=seed)
    weights = np.exp(4 * np.random.default_rng(seed).standard_normal(60))
    model = gradfit.fit(A, target, weights=weights, loss="absolute")
    assert model.cost == pytest.approx(2 * programme(A, target, 0.5, weights)[0], rel=1e-9)


@pytest.mark.parametrize("wild", ["x", "weight"])
def test_one_wild_row_among_many(wild):
    (A, target), weights = problem(rows=6_000, features=4, noise=1), np.ones(6_000)
    (A[0] if wild == "x" else weights)[0] = 1e6
    model = gradfit.fit(A, target, weights=weights, loss=gradfit.quantile(0.9))
    assert model.cost == pytest.approx(programme(A, target, 0.9, weights)[0], rel=1e-9)


@pytest.mark.filterwarnings("ignore::gradfit.RankWarning")
def test_a_huber_lasso_is_not_trapped_where_its_scale_vanishes():
    rng = np.random.default_rng(2)
    A = rng.standard_normal((30, 60))
    target = A[:, :4].sum(axis=1) + rng.standard_normal(30)
    assert np.count_nonzero(gradfit.fit(A, target, loss="huber", l1=0.3).coef) < 15
    interpolating = np.append(0, np.linalg.lstsq(A, target)[0])
    with pytest.warns(gradfit.ConvergenceWarning, match="scale fell to 0"):
        gradfit.fit(A, target, loss="huber", l1=0.3, theta0=interpolating)
    assert gradfit.fit(A, np.full(30, 3.0), loss="huber", l1=0.3).theta.tolist() == [3] + [0] * 60


def test_a_robust_path_is_scored_by_its_own_loss_and_in_its_own_units():
    spoilt = 1e6 * (y + 1e3 * (np.arange(240) < 12))
    found = gradfit.path(X, spoilt, "l2", folds=2, loss="huber")
    assert found.measure == "mean loss"
    assert distance(found.best.coef, gradfit.fit(X, spoilt, loss="huber").coef) < 0.3


def test_a_start_that_fits_most_rows_exactly_does_not_trap_the_scale_at_zero():
    rng = np.random.default_rng(34)
    A = rng.standard_normal((14, 7))
    target = A.sum(axis=1) + rng.standard_normal(14) * (rng.random(14) < 0.5)
    theirs = HuberRegressor(alpha=0.03 * 14, tol=1e-12, max_iter=3_000).fit(A, target)
    assert gradfit.fit(A, target, loss="huber", l2=0.03).scale == pytest.approx(theirs.scale_, rel=1e-3)
