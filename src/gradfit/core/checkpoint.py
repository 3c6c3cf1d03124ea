"""What a finished run leaves for a later call to go on from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.history import History
from gradfit.core.objective import Place
from gradfit.core.penalty import Penalty


class Checkpoint(NamedTuple):
    arguments: Mapping[str, Any]  # the options that the run was given
    theta: np.ndarray
    steps: int
    history: History | None
    penalty: Penalty
    outline: np.ndarray  # a few numbers that tell its rows from others
    state: Any  # the loop's, or None where θ is all that the method remembers
    place: Place
