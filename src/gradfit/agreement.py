"""Whether several processes were given the same options."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from gradfit.core.losses import Huber, Pinball
from gradfit.data.tables import READING_OPTIONS, as_names
from gradfit.options import DEFAULTS, Options
from gradfit.support.checks import as_integer
from gradfit.support.programs import compiled

_OWN = (
    *READING_OPTIONS,
    "weights",
    "target",
    "features",
    "missing",
    "device",
    "progress",
    "history",
    "resume",
)  # compared apart, or not at all
_TRIAL_STEPS = 10_000  # far enough to see most schedules decay


def described(given: Mapping[str, Any], more: Mapping[str, Any], has_rows: bool) -> dict[str, Any]:
    """The options that decide the model, in a form that is equal wherever they mean the same."""
    options = Options.of(given)
    names = ["dtype", *DEFAULTS]  # dtype first, since tol's default follows from it
    values = {name: getattr(options, name) for name in names if name not in _OWN}
    values |= {"dtype": options.float_type.__name__, "seed": str(as_integer(options.seed))}
    values |= {"tol": options.tolerance(), "max_steps": options.step_limit()}
    if callable(options.method):
        values["method"] = options.method(0.1)
    if options.theta0 is None or (isinstance(options.theta0, str) and options.theta0 == "zeros"):
        values["theta0"] = 0
    lower, upper = values.pop("bounds") or (None, None)
    values |= {"bounds": f"{_comparable(lower)} to {_comparable(upper)}", **more}
    described = {name: _comparable(value) for name, value in values.items()}
    if has_rows:
        described["na"] = repr(given.get("na") and sorted(as_names(given["na"]) or ()))
        columns = {name: given[name] for name in ("target", "features") if given.get(name) is not None}
        weights = given.get("weights")
        if np.isscalar(weights) or (weights is None and columns):  # values belong to this process's rows
            columns["weights"] = weights
        for name, value in columns.items():
            described[name] = repr(sorted(column.casefold() for column in as_names(value) or []))
    return described


def _comparable(value: Any) -> str | list[float]:
    if value is None or isinstance(value, str | Huber | Pinball):
        return repr(value)
    try:
        if callable(value) or hasattr(value, "update"):
            return _trial(optax.sgd(value) if callable(value) else value)
        numbers = np.asarray(value, np.float64).ravel() + 0.0  # adding turns -0.0 into 0.0
        if (numbers == numbers[0]).all():  # one number stands for an array of it
            return str(numbers[0]).removesuffix(".0")
        return f"an array with checksum {hashlib.sha256(numbers.tobytes()).hexdigest()[:12]}"
    except Exception:  # such as an optimizer for one shape of theta; raising here would leave the others waiting
        return f"a {type(value).__name__}"


def _trial(optimizer: Any) -> list[float]:
    """How far an optimizer has stepped at a few times. Functions can be compared only by what they do."""
    optimizer = optax.with_extra_args_support(optimizer)
    points = np.sin(np.arange(1.0, 2 * _TRIAL_STEPS + 1)).reshape(-1, 2, 1)  # fixed, so that rounding can't build up

    def bowl(theta: Any) -> Any:
        return (theta**2).sum() / 2

    def step(state: Any, theta: Any) -> tuple[Any, Any]:
        update, state = optimizer.update(theta, state, theta, value=bowl(theta), grad=theta, value_fn=bowl)
        return state, abs(update).sum()

    lengths = compiled(lambda points: jax.lax.scan(step, optimizer.init(points[0]), points)[1])(points)
    return np.cumsum(np.asarray(lengths))[[0, 9, 99, 999, -1]].tolist()
