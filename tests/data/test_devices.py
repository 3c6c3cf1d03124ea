"""Device arrays: on simulated CPU devices everywhere, and on a GPU where there is one."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import distance, lstsq_theta, problem

import gradfit
from gradfit import example, routes
from gradfit.data import blocks
from gradfit.linalg import matrices

pytestmark = pytest.mark.processes

GPU = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU")]
LAYOUTS = {
    "rows": ((4,), AxisType.Explicit, PartitionSpec("a")),
    "rows and columns": ((2, 2), AxisType.Auto, PartitionSpec("a", "b")),
}
PLACES = [*LAYOUTS, pytest.param("gpu", marks=GPU)]


def placed(where, X, y):
    with jax.enable_x64(True):
        if where == "gpu":
            return jax.device_put((X, y), jax.devices("gpu")[0])
        shape, kind, spec = LAYOUTS[where]
        mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape), devices=jax.devices("cpu")[:4])
        return jax.device_put(X, NamedSharding(mesh, spec)), jax.device_put(y, NamedSharding(mesh, PartitionSpec("a")))


@pytest.fixture
def largest_transfer(monkeypatch):
    """The most values that any one array brought to the host."""
    sizes, asarray = [0], np.asarray

    def watched(values, *args, **kwargs):
        sizes.append(values.size if isinstance(values, jax.Array) else 0)
        return asarray(values, *args, **kwargs)

    monkeypatch.setattr(np, "asarray", watched)
    return lambda: max(sizes)


@pytest.mark.parametrize("condition", [3, 1e7])
@pytest.mark.parametrize("where", PLACES)
def test_device_arrays_are_compressed_where_they_lie(where, condition, largest_transfer, monkeypatch):
    monkeypatch.setattr(blocks, "_DEVICE_VALUES", 2500)
    (X, y), weights = problem(4000, 4, condition), np.arange(4000) % 3
    expected, model = gradfit.fit(X + 9, y, weights=weights), gradfit.fit(*placed(where, X + 9, y), weights=weights)
    assert distance(model.theta, expected.theta) < 1e-12
    assert largest_transfer() < 1000
    np.testing.assert_allclose(model.summary(robust=True).stderr, expected.summary(robust=True).stderr, rtol=1e-6)


@pytest.mark.parametrize("where", PLACES)
def test_the_matrix_free_route_gathers_nothing(where, largest_transfer, monkeypatch):
    monkeypatch.setattr(routes, "WIDE_COLUMNS", 10)
    X, y = problem(4000, 12)
    model = gradfit.fit(*placed(where, X, y), method="cg")
    assert model.evidence.compressed is None
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-10
    assert largest_transfer() < 1000


@pytest.mark.parametrize("where", PLACES)
def test_float32_device_arrays_another_loss_and_bad_values(afresh, where, monkeypatch):
    monkeypatch.setattr(matrices, "_BLOCK_VALUES", 1500)
    X, y = (np.float32(values) for values in problem(4000, 4))
    for options in ({}, {"loss": "huber"}):
        assert distance(gradfit.fit(*placed(where, X, y), **options).theta, gradfit.fit(X, y, **options).theta) < 1e-10
    X[3210, 2] = np.inf
    with pytest.raises(ValueError, match="row 3210, column 2"):
        gradfit.fit(*placed(where, X, y))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=GPU)])
def test_host_arrays_go_to_the_named_device(device):
    assert gradfit.fit(example.X, example.Y, device=device, **example.RECIPE).steps == 359
    X, y = problem(20_000, 30)
    assert distance(gradfit.fit(X, y, device=device).theta, lstsq_theta(X, y)) < 1e-13
    with jax.default_device(jax.devices(device)[0]):
        assert distance(gradfit.descend(X, y).theta, lstsq_theta(X, y)) < 1e-5
