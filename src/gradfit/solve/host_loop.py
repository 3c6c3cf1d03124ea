"""The second loop. Its steps are passes over rows that may stream or lie in other processes, so it runs on the host.

A solver is a generator of the points that it visits, which stops once it can do no better.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.history import History
from gradfit.core.result import CONVERGED, DIVERGED, MAX_STEPS, Result, Status
from gradfit.core.stopping import finalise
from gradfit.linalg import Array, as_step
from gradfit.solve import Plan


class Visit(NamedTuple):
    step: int  # a later visit with the same number replaces an earlier one
    theta: Array
    cost: Any
    error: float  # NaN if the loss has no derivative there
    findings: Mapping[str, Any] = {}  # more fields of the result


def followed(visits: Iterator[Visit], plan: Plan, goal: float) -> Result:
    """Until the error is below the goal, or the steps run out. Its history has every point."""
    path, tol = {}, plan.controls.tolerance()
    for last in visits:
        path[last.step] = History(np.int32(last.step), last.theta, last.cost)  # type: ignore[arg-type]
        if not last.error >= goal or last.step >= plan.step_limit:
            break
    status = MAX_STEPS if last.step >= plan.step_limit and not last.error < tol else CONVERGED
    if np.isnan(last.error) or (last.error == np.inf and not np.isfinite(last.cost)):
        status = DIVERGED
    history = jax.tree.map(lambda *values: np.array(values), *path.values())
    result = Result(last.theta, last.cost, as_step(last.step), Status(np.array(status)), last.error, history)
    return finalise(result._replace(**last.findings), 0.0, tol)
