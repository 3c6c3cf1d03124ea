import os
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

import pytest

# Must be set before JAX starts. The sharding tests use all four.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("MPLBACKEND", "agg")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile as for users, which takes over twice as long")


def pytest_configure(config):
    """Most of the suite's time is compiling. So workers and later runs share programs, and XLA does the least."""
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ["GRADFIT_CACHE"] = str(config.cache.mkdir("gradfit")) if hasattr(config, "cache") else "0"
    if not config.getoption("optimized") and config.getoption("markexpr") != "h100":
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        flags = "--xla_cpu_parallel_codegen_split_count=1 --xla_llvm_disable_expensive_passes=true"
        if version("jaxlib").startswith("0.10."):  # later ones have only the new code generator
            flags += " --xla_cpu_use_fusion_emitters=false"
        os.environ.setdefault("XLA_FLAGS", flags)


def pytest_runtest_setup(item):
    if item.get_closest_marker("optimized") and not item.config.getoption("optimized"):
        pytest.skip("it tests the generated code, so run it with --optimized")


@pytest.fixture
def afresh(monkeypatch):
    """For a test that patches what is compiled, or counts compilations. It neither uses nor leaves a program."""
    from gradfit.support import programs

    monkeypatch.setenv("GRADFIT_CACHE", "0")
    monkeypatch.setattr(programs, "_program", lru_cache(programs.MAX_PROGRAMS)(programs._Program))


@pytest.fixture(scope="session")
def reference():
    """The folder of outside data with known answers: nist/ and tables/."""
    folder = os.environ.get("GRADFIT_REFERENCE")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set GRADFIT_REFERENCE to the folder that holds nist/ and tables/")
    return Path(folder)
