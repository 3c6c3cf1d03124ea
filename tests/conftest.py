import os
from pathlib import Path

import pytest

# Must be set before JAX starts. The sharding tests use all four.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("MPLBACKEND", "agg")


@pytest.fixture(scope="session")
def reference():
    """The folder of outside data with known answers: nist/ and tables/."""
    folder = os.environ.get("GRADFIT_REFERENCE")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set GRADFIT_REFERENCE to the folder that holds nist/ and tables/")
    return Path(folder)
