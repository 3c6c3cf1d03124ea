"""Programs kept between runs. A stale or damaged entry must never be used."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from support import distance, lstsq_theta, problem

import gradfit
from gradfit import routes
from gradfit.linalg import reciprocal
from gradfit.support import disk_cache, programs

pytestmark = pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
X, y = problem()
SCRIPT = """
import jax, gradfit
compiled = []
listen = jax.monitoring.register_event_duration_secs_listener
listen(lambda event, *_, **__: compiled.append("backend_compile" in event))
slope = gradfit.fit([1, 2, 3], [3, 5, 7], **{options}).coef[0]
print(round(slope, 9), sum(compiled))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, and no program in memory at any call."""
    monkeypatch.setenv("GRADFIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "_program", programs._Program)
    return tmp_path / "cache" / "programs"


@pytest.fixture
def loads(monkeypatch):
    made, load = [], disk_cache.serialize_executable.deserialize_and_load
    monkeypatch.setattr(disk_cache.serialize_executable, "deserialize_and_load", lambda *a: made.append(a) or load(*a))
    return made


def invert(size=2):
    inverse = programs.compiled(reciprocal)(np.full(size, 4.0))
    assert inverse.tolist() == [0.25] * size
    return inverse


def start(options=None, **environment):
    command = [sys.executable, "-c", SCRIPT.format(options=options or {})]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def answer(process):
    slope, compilations = process.communicate()[0].split()
    return float(slope), int(compilations)


def test_a_fit_loads_what_an_earlier_one_compiled(folder, loads):
    first, second = gradfit.fit(X, y), gradfit.fit(X, y)
    assert (len(list(folder.iterdir())), len(loads)) == (1, 1)
    assert folder.stat().st_mode & 0o777 == 0o700
    np.testing.assert_array_equal(first.theta, second.theta)


@pytest.mark.parametrize("change", ["source", "jax", "x64", "precision", "flags", "processor", "shape"])
def test_any_change_misses(folder, loads, monkeypatch, change):
    invert()
    if change == "source":
        monkeypatch.setattr(disk_cache, "_IMPORTED_SOURCE", "edited")
    if change == "jax":
        monkeypatch.setattr(jax, "__version__", "99")
    if change == "flags":
        monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " ")
    if change == "processor":
        monkeypatch.setattr(disk_cache, "_processor", lambda: "another")
    with jax.enable_x64(change == "x64"), jax.default_matmul_precision("highest" if change == "precision" else None):
        assert invert(3 if change == "shape" else 2).dtype == (np.float64 if change == "x64" else np.float32)
    assert loads == []


def test_nothing_is_saved_once_the_source_has_changed_under_a_process(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_source", lambda: "edited")
    invert()
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("damage", ["truncated", "empty", "one bit", "another program's", "open to others"])
def test_a_bad_entry_is_replaced(folder, loads, damage):
    invert(3)
    (other,) = folder.iterdir()
    invert()
    (entry,) = set(folder.iterdir()) - {other}
    whole = entry.read_bytes()
    flipped = whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]
    damaged = {"truncated": whole[:-100], "empty": b"", "one bit": flipped, "another program's": other.read_bytes()}
    entry.write_bytes(damaged.get(damage, whole))
    entry.chmod(0o666 if damage == "open to others" else 0o600)
    invert()
    assert loads == []
    invert()
    assert len(loads) == 1


@pytest.mark.parametrize("opened", ["the folder", "its parent"])
def test_a_folder_that_others_can_write_to_is_neither_read_nor_written(folder, loads, opened):
    invert()
    (folder if opened == "the folder" else folder.parent).chmod(0o777)
    invert(), invert(3)
    assert (len(list(folder.iterdir())), loads) == (1, [])


def test_a_read_only_folder_is_read(folder, loads, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    invert()
    folder.chmod(0o500)
    if os.getuid() == 0:  # whom no permission stops
        monkeypatch.setattr(disk_cache.tempfile, "NamedTemporaryFile", refuse)
        monkeypatch.setattr(os, "utime", refuse)
    invert(), invert(3)
    assert (len(list(folder.iterdir())), len(loads)) == (1, 1)


@pytest.mark.parametrize("setting", ["0", "a file"])
def test_it_can_be_turned_off_and_needs_no_folder(folder, monkeypatch, tmp_path, setting):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADFIT_CACHE", setting)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Path("a file").touch()
    invert()
    assert os.listdir() == ["a file"]


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, loads, monkeypatch):
    invert(2)
    (first,) = folder.iterdir()
    invert(3)
    for path in folder.iterdir():
        os.utime(path, (0, 0 if path == first else 1))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2.5 * first.stat().st_size)
    (folder / "notes.txt").touch()
    invert(2), invert(4)
    assert len(list(folder.iterdir())) == 3
    assert first.exists()
    assert (folder / "notes.txt").exists()


def halved_square(residual):
    return residual**2 / 2


@pytest.mark.parametrize(
    "options",
    [
        {"method": optax.sgd(0.1)},
        {"learning_rate": optax.constant_schedule(0.1)},
        {"learning_rate": 0.1, "loss": halved_square},
    ],
    ids=["optimizer", "schedule", "loss"],
)
def test_a_users_function_is_not_kept(folder, options):
    assert gradfit.fit(X, y, tol=0, max_steps=2, **options).steps == 2
    assert list(folder.iterdir()) == []


def test_a_callback_is_not_kept(folder, monkeypatch):
    monkeypatch.setattr(routes, "MAX_FALLBACK_COLUMNS", 2)
    assert distance(gradfit.fit(scipy.sparse.csr_array(X), y).theta, lstsq_theta(X, y)) < 1e-9
    assert list(folder.iterdir()) == []


@pytest.mark.processes
def test_processes_share_it_until_a_source_file_changes(folder, tmp_path):
    copy = shutil.copytree(Path(gradfit.__file__).parent, tmp_path / "src" / "gradfit")
    # A lasso calls LAPACK, which must be linked first. With tol=0, no refinement mends its answer.
    lasso, path = {"l1": 1 / 3, "tol": 0, "max_steps": 5}, {"PYTHONPATH": str(copy.parent)}
    assert [answer(process)[0] for process in [start(lasso, **path), start(lasso, **path)]] == [1.5, 1.5]
    assert answer(start(lasso, **path)) == (1.5, 0)
    cost = copy / "core" / "cost.py"
    cost.write_text(cost.read_text().replace("- problem.y\n", "- 2 * problem.y\n"))
    slope, compilations = answer(start(lasso, **path))
    assert slope != 1.5
    assert compilations


@pytest.mark.processes
def test_it_leaves_the_work_to_jaxs_own_cache(folder, tmp_path):
    jaxs = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert [answer(start(**jaxs))[0] for _ in range(2)] == [2, 2]
    assert not folder.exists()
