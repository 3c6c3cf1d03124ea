import json

import numpy as np
import optax
import pytest
from support import distance, no_compilation, problem

import gradfit
from gradfit.example import X, Y


def test_a_sweep_gives_each_rate_its_own_status_and_path():
    slow, fine, wild = result = gradfit.sweep(X, Y, [1e-4, 0.06, 0.064], max_steps=3000)
    assert [model.status for model in result] == ["max_steps", "converged", "diverged"]
    assert result.stable_rate == pytest.approx(0.06287, rel=1e-4)
    alone = gradfit.fit(X, Y, learning_rate=0.06, history=True)
    assert fine.steps == alone.steps
    assert max(map(distance, fine.history.theta[1:], alone.history.theta[fine.history.step[1:]])) < 1e-12
    assert slow.history.step[-1] == 3000
    assert wild.history.cost[-1] > 100 * wild.history.cost[0]
    with no_compilation():
        gradfit.sweep(X, Y, [0.01, 0.02, 0.03])


@pytest.mark.parametrize("rates", [[], [0.1, -1], 0.1, [np.nan]])
def test_a_sweep_needs_positive_rates(rates):
    with pytest.raises(ValueError, match="learning_rates"):
        gradfit.sweep(X, Y, rates)


def test_compare_measures_each_method_and_survives_a_failure():
    methods = {"gd": "gd", "qr": "qr", "wild": {"learning_rate": 50.0}, "slow": optax.sgd(1e-9)}
    comparison = gradfit.compare(*problem(), methods, tol=1e-6, repeats=1)
    assert [timing.status for timing in comparison] == ["converged", "converged", "diverged", "max_steps"]
    assert comparison["qr"].error < 1e-14 < comparison["gd"].error < 2e-6 < comparison["slow"].error
    assert comparison["gd"].steps > 10
    assert comparison["gd"].memory > 0
    assert comparison["wild"].label == "wild (compressed)"
    assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["methods"][2]["seconds"] is None


def test_each_run_over_seeds_and_batch_sizes_is_its_own_fit():
    X, y = gradfit.synthetic(60, 3).arrays()
    options = {"theta0": "random", "count": "batches", "tol": 0, "max_steps": 40}
    result = gradfit.sweep(X, y, [0.01, 0.1, 1e9], seeds=[5, 6], batch_sizes=[1, 8], **options)
    assert result.costs.shape == (2, 3, 2)
    assert np.isinf(result.costs[:, 2]).all()
    assert result.stable_rate == result.stable_rates[0] < result.stable_rates[1]
    alone = gradfit.fit(X, y, learning_rate=0.1, seed=6, batch_size=8, history=True, **options)
    np.testing.assert_allclose(result[9].history.theta, alone.history.theta, rtol=1e-10)
    assert result.costs[1, 1, 1] == pytest.approx(alone.cost)
    np.testing.assert_allclose(*(gradfit.fit(X, y, resume=model).theta for model in (result[9], alone)), rtol=1e-10)
    assert "Medians of 2 seeds" in repr(result)

    bands = gradfit.plot.sweep(result).axes[0]
    assert len(bands.lines) == len(bands.patches) == 6
    assert bands.lines[4].get_ydata()[-1] == pytest.approx(np.median(result.costs[1, 1]))
    cells = gradfit.plot.grid(result).axes[0].images[0].get_array()
    assert cells.mask[:, 2].all()
    np.testing.assert_allclose(cells[1, :2], np.median(result.costs[1, :2], axis=1))


def test_seeds_draw_new_synthetic_rows_and_a_stream_is_swept_as_it_arrives():
    data, options = gradfit.synthetic(60, 3), {"batch_size": 4, "tol": 0, "max_steps": 1}
    drawn = gradfit.sweep(data, None, [0.05, 0.1], seeds=2, **options)
    arriving = gradfit.sweep(iter(data.draw(60, seed=1)), None, [0.05, 0.1], seeds=2, **options)
    expected = gradfit.fit(data.draw(60, seed=1), learning_rate=0.05, seed=1, **options).theta
    np.testing.assert_allclose([drawn[1].theta, arriving[1].theta], [expected, expected], rtol=1e-10)
