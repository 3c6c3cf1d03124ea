import sqlite3
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support import distance, problem

import gradfit
from gradfit.data import streams, synthetic_data

X, y = problem(3000)
X += np.array([0, 1.7e9, 5])
EXPECTED = gradfit.fit(X, y)


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setattr(streams, "_GROUP_VALUES", 200)


def chunks(size, X=X, y=y):
    return [(X[start : start + size], y[start : start + size]) for start in range(0, len(y), size)]


def assert_same(model, expected=EXPECTED):
    assert (model.rows, model.converged) == (expected.rows, True)
    np.testing.assert_allclose(model.theta, expected.theta, rtol=1e-10)
    np.testing.assert_allclose(model.stderr, expected.stderr, rtol=1e-10)


@pytest.mark.parametrize("size", [1, 7, 500, 2999, 3000])
def test_any_chunk_size_and_order_gives_the_in_memory_fit(size):
    parts = [*chunks(size), (X[:0], y[:0])]
    np.random.default_rng(size).shuffle(parts)
    assert_same(gradfit.fit(iter(parts)))


@pytest.mark.parametrize("size", [2, 700])
def test_compressed_parts_add_up(size):
    assert_same(gradfit.fit(sum(gradfit.compress(*chunk) for chunk in chunks(size))))


def test_chunks_carry_their_own_weights():
    weights = np.where(np.arange(3000) < 1000, 0, np.arange(3000) % 5)
    parts = [(X[i : i + 500], y[i : i + 500], weights[i : i + 500]) for i in range(0, 3000, 500)]
    assert_same(gradfit.fit(parts), gradfit.fit(X, y, weights=weights))


def test_a_reader_may_reuse_its_buffer_and_belong_to_one_thread():
    database = sqlite3.connect(":memory:")

    def read():
        buffer = np.empty((10, 4))
        for part in chunks(10):
            database.execute("select 1")
            buffer[:] = np.column_stack(part)
            yield buffer[:, :3], buffer[:, 3]

    assert_same(gradfit.fit(read()))
    database.close()


def test_the_squared_loss_reads_once_and_robust_errors_read_again():
    class Counted:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(chunks(500))

    source = Counted()
    model = gradfit.fit(source)
    assert_same(model)
    assert source.passes == 1
    np.testing.assert_allclose(model.summary(robust=True).stderr, EXPECTED.summary(robust=True).stderr, rtol=1e-5)


def test_a_method_that_needs_more_passes_says_so_of_an_iterator():
    with pytest.raises(ValueError, match="read only once"):
        gradfit.fit(iter(chunks(500)), loss="huber")
    with pytest.raises(ValueError, match="second pass"):
        gradfit.fit(iter(chunks(500))).summary(robust=True)
    with pytest.raises(ValueError, match="pass the rows"):
        gradfit.fit(gradfit.compress(X, y), method="sgd")
    assert distance(gradfit.fit(chunks(500), loss="huber").theta, gradfit.fit(X, y, loss="huber").theta) < 1e-9


def test_loading_for_such_a_method_has_a_limit(monkeypatch):
    monkeypatch.setattr(streams, "MAX_LOADED_BYTES", 10_000)
    with pytest.raises(ValueError, match="pass the limit"):
        gradfit.fit(chunks(500), loss="huber", method="lbfgs")


def test_an_ill_conditioned_stream_is_refined_if_it_can_be_and_warns_if_not():
    hard, target = problem(3000, condition=1e8)
    assert distance(gradfit.fit(chunks(500, hard, target)).theta, gradfit.fit(hard, target).theta) < 1e-14
    with pytest.warns(gradfit.ConvergenceWarning):
        gradfit.fit(iter(chunks(500, hard, target)))


def test_errors_say_where():
    with pytest.raises(ValueError, match=r"y .* row 2345"):
        gradfit.fit(chunks(500, y=np.where(np.arange(3000) == 2345, np.nan, y)))
    with pytest.raises(ValueError, match="chunk 1: X and y have 2 and 1 columns"):
        gradfit.fit([(X, y), (X[:, :2], y)])
    with pytest.raises(ValueError, match="different columns"):
        gradfit.compress(X, y) + gradfit.compress(X[:, :2], y)
    with pytest.raises(ValueError, match="no rows"):
        gradfit.fit(iter([]))


def test_levels_that_appear_late_join_in_files_frames_and_sums(tmp_path):
    kind = np.r_[np.tile(["m", "z"], 500), np.tile(["a", "z"], 500), ["b"] * 1000]
    frame = pd.DataFrame({"x": X[:, 0], "kind": kind, "y": y + (kind == "b")})
    parts = [frame[i : i + 1000] for i in (0, 1000, 2000)]
    paths = [tmp_path / f"{index}.csv" for index in range(3)]
    for part, path in zip(parts, paths, strict=True):
        part[["y", "kind", "x"] if path == paths[1] else frame.columns].to_csv(path, index=False)
    expected = gradfit.fit(np.c_[X[:, 0], kind == "b", kind == "m", kind == "z"], frame.y)
    total = sum(gradfit.compress(part, target="y") for part in parts)
    for model in (gradfit.fit(paths, target="y"), gradfit.fit(iter(parts), target="y"), gradfit.fit(total)):
        assert model.names == ["x", "kind=b", "kind=m", "kind=z"]
        assert_same(model, expected)
    robust = gradfit.fit(paths, target="y").summary(robust=True)
    np.testing.assert_allclose(robust.stderr, expected.summary(robust=True).stderr, rtol=1e-9)


def test_a_memory_mapped_array_is_read_in_place(tmp_path):
    tall, target = problem(1_000_000, 3)
    np.save(tmp_path / "X.npy", tall)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    expected = gradfit.fit(tall, target)
    tracemalloc.start()
    model = gradfit.fit(mapped, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(model, expected)
    assert peak < tall.nbytes / 2


def test_too_many_columns_are_refused_before_any_is_read():
    with pytest.raises(ValueError, match="limit is 20,000"):
        gradfit.compress(np.broadcast_to(1.0, (10**6, 30_000)), np.broadcast_to(1.0, 10**6))


def test_synthetic_data_is_the_same_however_it_is_read(monkeypatch):
    monkeypatch.setattr(synthetic_data, "_BLOCK_VALUES", 30_000)
    data = gradfit.synthetic(20_001, 4, condition=100, noise=0.01, seed=3)
    X, y = data.arrays()
    assert len(list(data)) == 4
    np.testing.assert_array_equal(np.vstack([np.column_stack(chunk) for chunk in data]), np.c_[X, y], strict=True)
    assert np.linalg.cond(X) == pytest.approx(100, rel=0.05)
    assert np.linalg.cond(X / X.std(axis=0)) > 50
    assert np.std(y - data.theta[0] - X @ data.theta[1:]) == pytest.approx(0.01, rel=0.05)
    assert_same(gradfit.fit(data), gradfit.fit(X, y))
    assert gradfit.synthetic(20_001, 4, condition=100, seed=4).arrays()[0][0, 0] != X[0, 0]
