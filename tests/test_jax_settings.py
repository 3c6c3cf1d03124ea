"""Our JAX settings cover all our own work and none of the user's, and the user's don't break us."""

import re
from contextlib import ExitStack
from functools import partial

import jax
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import NamedSharding, PartitionSpec
from support import distance, lstsq_theta, problem

import gradfit
from gradfit.data import streams

X, y = problem(2000)
WEIGHTS = np.linspace(1, 2, 2000)


def sharded(*arrays):
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    with jax.enable_x64(True):
        return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("rows")))


@pytest.fixture
def strict():
    with ExitStack() as stack:
        stack.enter_context(jax.numpy_rank_promotion("raise"))
        stack.enter_context(jax.numpy_dtype_promotion("strict"))
        stack.enter_context(jax.transfer_guard("disallow"))
        yield


@pytest.mark.parametrize("function", [partial(gradfit.fit, device="cpu"), gradfit.compress])
def test_a_generator_runs_in_the_users_settings(function, monkeypatch):
    monkeypatch.setattr(streams, "_GROUP_VALUES", 10)
    seen = []

    def chunks():
        for seed in range(4):
            rows = jax.random.normal(jax.random.key(seed), (20, 3))
            seen.append((rows.tolist(), rows.dtype, rows.devices(), jax.config.jax_default_matmul_precision))
            yield rows[:, :2], rows[:, 2]

    with jax.default_device(jax.devices("cpu")[1]):
        list(chunks())
        function(chunks())
    assert seen[:4] == seen[4:]


def test_weighted_device_arrays_work_as_chunks_and_in_a_later_summary(monkeypatch):
    expected = gradfit.fit(X, y, weights=WEIGHTS)
    on_devices = sharded(X, y, WEIGHTS)
    halves = [sharded(X[rows], y[rows], WEIGHTS[rows]) for rows in (slice(1000), slice(1000, None))]
    for model in (gradfit.fit(*on_devices[:2], weights=on_devices[2]), gradfit.fit(halves)):
        assert distance(model.theta, expected.theta) < 1e-12
        np.testing.assert_allclose(model.summary(robust=True).stderr, expected.summary(robust=True).stderr, rtol=1e-10)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "momentum", "dtype": "float32", "history": True}, {"method": "sgd"}, {"loss": gradfit.huber(1)}],
)
def test_fit_works_under_strict_settings(strict, options):
    model = gradfit.fit(X, y, weights=WEIGHTS, **options)
    assert distance(model.theta, lstsq_theta(X, y, WEIGHTS)) < 1e-3
    assert model.summary(robust=True).r_squared > 0.9


def test_the_other_calls_work_under_strict_settings(strict):
    expected, on_devices = lstsq_theta(X, y), sharded(X, y)
    model = gradfit.fit(*on_devices, history=True)
    assert distance(model.theta, expected) < 1e-12
    assert model.summary(robust=True).stderr.all()
    assert distance(model.predict(on_devices[0]), expected[0] + X @ expected[1:]) < 1e-12
    assert distance(gradfit.sweep(X, y, [0.5])[0].theta, expected) < 1e-9
    assert gradfit.verify(X, y).ok
    assert gradfit.plot.contours(model, X, y).axes
    data = gradfit.synthetic(1000, 2, condition=2, noise=0, seed=jax.device_put(np.uint32([0, 1])))
    assert distance(gradfit.fit(data).theta, gradfit.fit(*data.arrays()).theta) < 1e-12
    sparse = scipy.sparse.random_array((16_000, 400), density=0.02, rng=np.random.default_rng(0))
    assert gradfit.fit(sparse, sparse.sum(axis=1)).coef == pytest.approx(1)


def test_the_pure_functions_work_under_strict_settings(strict):
    on_device, penalties = jax.device_put((np.float32(X), np.float32(y))), jax.device_put(np.float32([0.1, 0.2]))

    def held_out(l2, X, y):
        return gradfit.cost(gradfit.descend(X, y, l2=l2).theta, X, y)

    assert distance(jax.device_get(gradfit.descend(*on_device).theta), lstsq_theta(X, y)) < 1e-4
    slopes = jax.jit(jax.vmap(jax.grad(held_out), (0, None, None)))(penalties, *on_device)
    assert (jax.device_get(slopes) > 0).all()
    assert jax.device_get(gradfit.hypothesis([1, 2], [3])) == 7


def test_a_seed_means_the_same_whatever_the_users_generator():
    expected = gradfit.synthetic(10, 2).arrays()[0]
    with jax.default_prng_impl("rbg"), jax.threefry_partitionable(False):
        np.testing.assert_array_equal(gradfit.synthetic(10, 2).arrays()[0], expected)


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_every_product_is_at_full_precision_under_vmap(loss):
    def slope(X, y):
        return gradfit.descend(X, y, loss=loss).theta[1]

    batch = (np.ones((2, 50, 3), np.float32), np.ones((2, 50), np.float32))
    text = jax.jit(jax.vmap(jax.value_and_grad(slope))).lower(*batch).as_text()
    products = re.findall(r"dot_general .*", text)
    assert products
    assert [product for product in products if "[HIGHEST, HIGHEST]" not in product] == []
