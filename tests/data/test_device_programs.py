"""What would make a GPU crash or crawl, shown without one, on simulated devices."""

import re
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from data.test_devices import placed
from support import calls, compilations, distance, lstsq_theta, problem

import gradfit
from gradfit import routes
from gradfit.data import blocks
from gradfit.data.rows import as_rows
from gradfit.linalg import matrices
from gradfit.support.jax_settings import own_settings

pytestmark = pytest.mark.processes

X, y = problem(4000, 4)
WEIGHTS = np.linspace(1, 2, 4000)


@pytest.fixture
def waits(monkeypatch):
    """The number of values that each wait for a device brought to the host."""
    sizes, device_get = [], jax.device_get

    def watched(tree):
        sizes.append(sum(leaf.size for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", watched)
    return sizes


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="JAX has a GPU")
def test_a_missing_gpu_names_the_install_line():
    with pytest.raises(ValueError, match=re.escape('pip install ".[cuda]"')):
        gradfit.fit(X, y, device="gpu")


def test_a_pass_is_one_call_for_each_shard_and_one_wait(monkeypatch, waits):
    monkeypatch.setattr(blocks, "_DEVICE_VALUES", 1500)  # three blocks a shard
    data = placed("rows", X, y)
    with calls() as made:
        model = gradfit.fit(*data, weights=WEIGHTS)
    assert distance(model.theta, lstsq_theta(X, y, WEIGHTS)) < 1e-13
    passes = [call for call in made if call.name == "_over_a_shard"]
    buffers = [shard.data.unsafe_buffer_pointer() for shard in data[0].addressable_shards]
    assert [call.arguments[0][0].unsafe_buffer_pointer() for call in passes] == buffers
    assert len(waits) == 3  # the weights' total, a few rows for an origin, and the pass
    assert max(waits) <= 64 * 6


def test_a_pass_compiles_nothing_outside_its_programs():
    gradfit.fit(*placed("rows", X, y))
    data, before = placed("rows", X[:3000], y[:3000, None]), compilations()
    with calls() as made:
        gradfit.fit(*data)
    assert compilations() - before <= len(made) - 1  # the loop is shared


def test_host_arrays_go_over_in_blocks(monkeypatch, waits):
    monkeypatch.setattr(blocks, "_DEVICE_VALUES", 5000)
    monkeypatch.setattr("gradfit.data.rows.cpu_devices", tuple)  # so that the CPU device counts as a GPU
    with calls() as made:
        model = gradfit.fit(X, y, device="cpu")
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-13
    assert [len(call.arguments[0]) for call in made if call.name == "_stacked_products"] == [1000] * 4
    assert len(waits) == 1


@pytest.mark.parametrize("options", [{}, {"method": "qr"}, {"method": "cg"}, {"loss": "huber"}], ids=str)
def test_float32_data_gets_no_float64_copy(afresh, monkeypatch, options):
    monkeypatch.setattr(blocks, "_DEVICE_VALUES", 20_000)
    monkeypatch.setattr(matrices, "_BLOCK_VALUES", 20_000)
    monkeypatch.setattr(routes, "WIDE_COLUMNS", 10)
    wide, target = problem(40_000, 60, condition=1)
    data = placed("rows", np.float32(wide), target)
    with calls() as made:
        assert gradfit.fit(*data, **options).converged
    with own_settings():
        memory = {call.name: call.program.lower(*call.arguments).compile().memory_analysis() for call in made}
    shard_bytes = data[0].nbytes / 4
    too_large = [
        name for name, use in memory.items() if use.temp_size_in_bytes + use.output_size_in_bytes > shard_bytes
    ]
    assert too_large == [], memory
    assert max(use.argument_size_in_bytes for use in memory.values()) < 1.2 * shard_bytes


class Foreign:
    """An array of another library, which offers nothing but DLPack."""

    def __init__(self, values):
        self.shape, self.__dlpack__, self.__dlpack_device__ = values.shape, values.__dlpack__, values.__dlpack_device__


def test_a_dlpack_array_comes_in_without_a_copy():
    assert np.shares_memory(as_rows(Foreign(X), Foreign(y), None, None).X, X)
    model = gradfit.fit(Foreign(X), Foreign(y))
    assert distance(model.theta, lstsq_theta(X, y)) < 1e-13
    np.testing.assert_array_equal(model.predict(Foreign(X)), model.predict(X))
    assert distance(gradfit.descend(Foreign(X), Foreign(y)).theta, model.theta) < 1e-5


def test_pinned_memory_is_the_hosts():
    pinned = Foreign(X)
    pinned.__dlpack_device__ = lambda: (3, 0)
    assert np.shares_memory(as_rows(pinned, y, None, None).X, X)


def test_pytorch_tensors_with_a_gradient_gaps_or_bfloat16_come_in():
    torch = pytest.importorskip("torch")
    for tensor in (torch.tensor(X, requires_grad=True), torch.tensor(X)[:, ::2], torch.tensor(X).bfloat16()[:, ::2]):
        assert distance(gradfit.fit(tensor, y).theta, lstsq_theta(tensor.detach().double().numpy(), y)) < 1e-13


class Blas:
    """A BLAS as threadpoolctl sees it, whose limit is each thread's own, as MKL's is."""

    def __init__(self, listed):
        self.lib_controllers, self.local = [SimpleNamespace(num_threads=3)] if listed else [], threading.local()

    def limit(self, limits):
        self.local.threads = limits
        return threading.Lock()  # any context will do


@pytest.mark.parametrize(("listed", "threads"), [(True, 3), (False, 5)], ids=["mkl", "accelerate"])
def test_a_threaded_pass_uses_every_core_and_one_blas_thread_in_each(monkeypatch, listed, threads):
    blas = Blas(listed)
    monkeypatch.setattr(blocks, "_blas", lambda: blas)
    monkeypatch.setattr(blocks.os, "cpu_count", lambda: 5)
    assert blocks.in_threads(lambda items: getattr(blas.local, "threads", None), range(100)) == [1] * threads
