import os
from pathlib import Path

import pytest

# Must be set before JAX starts. The sharding tests use all four.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("MPLBACKEND", "agg")


def pytest_configure(config):
    """Most of the suite's time is compiling, so workers, subprocesses and later runs share the compiled programs."""
    if hasattr(config, "cache"):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("jax")))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture(scope="session")
def reference():
    """The folder of outside data with known answers: nist/ and tables/."""
    folder = os.environ.get("GRADFIT_REFERENCE")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set GRADFIT_REFERENCE to the folder that holds nist/ and tables/")
    return Path(folder)
