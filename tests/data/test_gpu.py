"""Every route with a GPU as JAX's default device. Without one, these run in a child process on a stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse
from support import calls, distance, exact_theta, lstsq_theta, problem

import gradfit
from gradfit import routes
from gradfit.cli import main
from gradfit.data import compressed, devices, synthetic_data
from gradfit.solve import running

HAS_GPU = devices.default_device() not in devices.cpu_devices()
GPU = devices.default_device()
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="JAX has no GPU")]
X, y = problem(4000, 4)
FEATURES = {
    "default": lambda X, y: gradfit.fit(X, y).summary(robust=True),
    "huber": lambda X, y: gradfit.fit(X, y, loss="huber", weights=abs(y)).converged,
    "quantile": lambda X, y: gradfit.fit(X, y, loss=gradfit.quantile(0.7)).converged,
    "missing": lambda X, y: gradfit.fit(X.at[5, 5].set(np.nan), y, missing="drop").rows_dropped == 1,
    "intervals": lambda X, y: gradfit.fit(X, y).predict(X, interval=0.9),
    "verify": lambda X, y: gradfit.verify(X, y) and gradfit.verify(X, y, jax.grad(gradfit.cost)),
    "batches": lambda X, y: gradfit.sweep(X, y, [0.1], method="sgd", max_steps=1),
    "path": lambda X, y: gradfit.path(X, y, folds=3).best.converged,
}


def on_gpu(*arrays):
    with jax.enable_x64(True):
        return jax.device_put(arrays, GPU)


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU, or this is the stand-in")
@pytest.mark.parametrize("platforms", ["standin", "standin,cpu"], ids=["no cpu backend", "gpu by default"])
@pytest.mark.processes
def test_on_a_stand_in(platforms):
    command = [
        sys.executable,
        Path(__file__).with_name("stand_in.py"),
        __file__,
        "-q",
        "-m",
        "gpu",
        "-p",
        "no:cacheprovider",
    ]
    environment = {**os.environ, "JAX_PLATFORMS": platforms, "JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
    assert " passed" in result.stdout.splitlines()[-1]


class TestWithAGpu:
    pytestmark = needs_gpu

    def test_small_compressed_steps_run_on_the_cpu_if_there_is_one(self):
        data = on_gpu(X, y)
        with calls() as made:
            model = gradfit.fit(*data, learning_rate=0.5)
        assert distance(model.theta, lstsq_theta(X, y)) < 1e-9
        places = {call.name: call.devices for call in made}
        assert (places["_over_a_shard"], places["advance"]) == ({GPU}, {devices.cpu_device() or GPU})

    def test_a_wide_factor_and_its_steps_stay_on_the_gpu(self, monkeypatch):
        for module in (compressed, running):
            monkeypatch.setattr(module, "MOST_HOST_COLUMNS", 2)
        data = on_gpu(X, y)
        with calls() as made:
            model = gradfit.fit(*data)
        assert distance(model.theta, lstsq_theta(X, y)) < 1e-13
        assert [call.name for call in made if call.devices != {GPU}] == []
        assert {"_cholesky_on_device", "run"} <= {call.name for call in made}

    @pytest.mark.parametrize("moves", [False, True], ids=["host array", "device='gpu'"])
    def test_the_matrix_free_route_takes_host_and_sparse_matrices(self, monkeypatch, moves):
        monkeypatch.setattr(routes, "MAX_FALLBACK_COLUMNS", 2)
        thinned = np.float32(X * (abs(X) > 0.3))
        for matrix in (thinned, scipy.sparse.csr_array(thinned)):
            with calls() as made:
                model = gradfit.fit(matrix, y, device=GPU if moves else None)
            assert distance(model.theta, lstsq_theta(np.float64(thinned), y)) < 1e-9
            assert model.r_squared > 0.9
            place = GPU if moves else devices.cpu_device() or GPU
            assert {device for call in made if call.name == "advance" for device in call.devices} == {place}

    def test_steps_on_the_rows_stay_on_the_gpu(self):
        single = np.float32(X)
        data = on_gpu(single, y)
        with calls() as made:
            model = gradfit.fit(*data, method="sgd")
        assert distance(model.theta, lstsq_theta(np.float64(single), y)) < 1e-9
        assert {device for call in made for device in call.devices} == {GPU}

    def test_doubled_precision_reaches_the_last_digits(self):
        hard, target = problem(1500, 4, condition=1e9)
        model = gradfit.fit(*on_gpu(hard, target))
        assert distance(model.theta, exact_theta(hard, target)) < 2 * model.error <= 2e-12

    def test_float32_descend_is_not_rounded_to_tf32(self):
        assert distance(gradfit.descend(X, y).theta, lstsq_theta(X, y)) < 1e-5

    def test_synthetic_data_is_made_and_used_on_the_gpu(self, monkeypatch):
        monkeypatch.setattr(synthetic_data, "_BLOCK_VALUES", 2000)
        data = gradfit.synthetic(20_000, 4, condition=3)
        with calls() as made:
            model = gradfit.fit(data)
        heavy = [call for call in made if call.name in ("_blocks", "_over_a_shard")]
        assert ([call.name for call in heavy].count("_blocks"), len(heavy)) == (2, 4)
        assert {device for call in heavy for device in call.devices} == {GPU}
        assert distance(model.theta, lstsq_theta(*data.arrays())) < 1e-13
        np.testing.assert_allclose(data.device_arrays()[0], data.arrays()[0], rtol=0, atol=1e-14)

    def test_statistics_and_prediction_work_on_gpu_arrays(self):
        data, expected = on_gpu(X, y), gradfit.fit(X, y)
        model = gradfit.fit(*data)
        np.testing.assert_allclose(model.summary("HC3").stderr, expected.summary("HC3").stderr, rtol=1e-10)
        np.testing.assert_allclose(model.predict(data[0], 0.9), expected.predict(X, 0.9), rtol=0, atol=1e-12)

    @pytest.mark.parametrize("feature", FEATURES)
    def test_no_feature_reads_back_a_tenth_of_a_large_x(self, feature, monkeypatch):
        large, target = on_gpu(*problem(200_000, 40))
        sizes = []

        def watched(convert):
            def call(values, *others, **named):
                sizes.extend(leaf.nbytes for leaf in jax.tree.leaves(values) if isinstance(leaf, jax.Array))
                return convert(values, *others, **named)

            return call

        for module, name in ((np, "asarray"), (np, "array"), (jax, "device_get")):
            monkeypatch.setattr(module, name, watched(getattr(module, name)))
        with jax.enable_x64(True):
            assert FEATURES[feature](large, target)
        assert 0 < sum(sizes) < large.nbytes / 10

    @pytest.mark.parametrize("options", [{}, {"count": "batches", "max_steps": 150, "average": True}])
    def test_batches_in_runs_of_a_known_length_take_the_same_steps(self, options):
        options = {"learning_rate": 0.1, "batch_size": 48, "tol": 0, "max_steps": 2, **options}
        assert distance(gradfit.fit(*on_gpu(X, y), **options).theta, gradfit.fit(X, y, **options).theta) < 1e-13

    def test_a_weighted_quantile_is_the_hosts(self):
        (tall, target), options = problem(30_000, 3), {"loss": gradfit.quantile(0.8), "weights": np.arange(30_000) % 3}
        assert (
            distance(gradfit.fit(*on_gpu(tall, target), **options).theta, gradfit.fit(tall, target, **options).theta)
            < 1e-9
        )

    def test_compare_places_the_data_first_and_names_the_card(self):
        with calls() as made:
            comparison = gradfit.compare(X, y, "auto", device=GPU, repeats=1)
        assert comparison.to_dict()["device"] == GPU.device_kind
        assert f"on {GPU.device_kind}" in str(comparison)
        assert "_over_a_shard" in {call.name for call in made}
        assert "_stacked_products" not in {call.name for call in made}  # which would be a block from the host

    def test_the_bench_command_makes_its_data_on_the_gpu(self, capsys):
        name = os.environ.get("JAX_PLATFORMS", "gpu").partition(",")[0] or "gpu"
        with calls() as made:
            assert main(["bench", "--rows", "4000", "--features", "4", "--methods", "auto", "--device", name]) == 0
        assert f"on {GPU.device_kind}" in capsys.readouterr().out
        assert [call.devices for call in made if call.name == "_blocks"] == [{GPU}]

    @pytest.mark.parametrize("library", ["torch", "cupy"])
    def test_other_libraries_arrays_come_in_without_a_copy(self, library):
        if GPU.platform == "cpu":
            pytest.skip("the stand-in has no memory that another library can reach")
        module = pytest.importorskip(library)
        theirs = module.asarray(X, device="cuda") if library == "torch" else module.asarray(X)
        model = gradfit.fit(theirs, y)
        address = theirs.data_ptr() if library == "torch" else theirs.data.ptr
        assert model.evidence.data.X.unsafe_buffer_pointer() == address
        assert distance(model.theta, lstsq_theta(X, y)) < 1e-13
        assert distance(gradfit.fit(theirs[:, ::2], y).theta, lstsq_theta(X[:, ::2], y)) < 1e-13
