"""The arguments of a call that goes on from an earlier run."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradfit.core.checks import Arguments
from gradfit.core.jax_settings import own_settings
from gradfit.core.seeds import as_integer
from gradfit.model import Model
from gradfit.option_checks import DIRECT
from gradfit.options import DEFAULTS

_PROBE = np.outer(np.geomspace(1e-9, 1e9, 19), [-1, 1])  # residuals
_DEFINE_THE_PROBLEM = ("intercept", "l1", "l2", "bounds", "standardize", "loss")
_DEFINE_THE_STEPS = ("method", "precondition", "compress", "batch_size", "count", "sampling", "average", "seed")
_DEFINE_THE_RUN = (*_DEFINE_THE_PROBLEM, *_DEFINE_THE_STEPS, "stop")


def resumable(function: Callable[Arguments, Model]) -> Callable[Arguments, Model]:
    """Only out here can an option that was left out be told from one that was given its default."""

    @wraps(function)
    def resumed(*values: Arguments.args, **named: Arguments.kwargs) -> Model:
        return function(*values, **(named if named.get("resume") is None else _continued(named)))

    return resumed


def _continued(arguments: Mapping[str, Any]) -> Any:
    """An option that is left out is the earlier run's."""
    model = arguments["resume"]
    if not isinstance(model, Model):
        raise ValueError(f"resume must be a model from fit, not a {type(model).__name__}")
    checkpoint = model.checkpoint
    if checkpoint is None:
        raise ValueError(
            "a model that was loaded from a file or unpickled can't resume, since it doesn't hold its optimizer's "
            "state; to start again from its theta, pass theta0=model.theta"
        )
    if model.status == "diverged":
        raise ValueError("a run that diverged can't resume")
    earlier, given = checkpoint.arguments, {name: value for name, value in arguments.items() if value is not None}
    if np.ndim(earlier.get("weights", 0)) and "weights" not in arguments:  # they belong to rows that may be new
        raise ValueError("that run had weights, so give those of these rows, or weights=None")
    if earlier.get("method") in DIRECT:
        raise ValueError(f"method {earlier['method']} takes no steps, so there is nothing to resume")
    for name in given.keys() & DEFAULTS.keys():
        if not _may_replace(name, earlier.get(name, DEFAULTS[name]), given[name]):
            raise ValueError(
                f"a resumed run keeps its {name}, so leave that out; or start a new one with theta0=model.theta"
            )
    weights = arguments.get("weights", earlier.get("weights"))
    return {**earlier, **given, "weights": weights, "theta0": checkpoint.theta, "resume": checkpoint}


def _may_replace(name: str, earlier: Any, given: Any) -> bool:
    """A loss is known by its values. Schedules and optax objects need only be of the same kind."""
    if name in ("learning_rate", "momentum"):
        return earlier is not None and callable(earlier) == callable(given)
    if name == "seed":
        return as_integer(earlier) == as_integer(given)
    if name == "dtype":
        return np.dtype(earlier) == np.dtype(given)
    if name == "bounds":
        return earlier is not None and all(map(np.array_equal, earlier, given))
    if name == "loss" and callable(given) and callable(earlier):
        with own_settings():
            return np.array_equal(earlier(jnp.array(_PROBE)), given(jnp.array(_PROBE)), equal_nan=True)
    if callable(given) or hasattr(given, "update"):
        return name not in _DEFINE_THE_RUN or not isinstance(earlier, str)
    return name not in _DEFINE_THE_RUN or np.array_equal(earlier, given)
