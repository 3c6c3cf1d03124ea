"""One update of an optax transformation, with whatever it needs beside the gradient."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp

from gradfit.core.arrays import Array
from gradfit.core.objective import Objective, Point

# A transformation doesn't say which arguments it takes, and some refuse any others. So each list is tried in turn.
_KNOWN_NEEDS = (("value", "grad", "value_fn"), ("value", "obj_fn"), ("grad_fn",))


def optax() -> Any:
    """Imported at its first use, since that takes a tenth of a short script's time."""
    return importlib.import_module("optax")


def schedule_free_part(state: Any) -> Any:
    """None if it has none."""

    def is_one(part: Any) -> bool:
        return isinstance(part, optax().contrib.ScheduleFreeState)

    return next(filter(is_one, jax.tree.leaves(state, is_one)), None)


def updated(transformation: Any, objective: Objective, point: Point, state: Any) -> tuple[Array, Any]:
    def cost(phi: Array) -> Array:
        return objective.costs(phi).sum()

    extras = {
        "value": point.costs.sum(),
        "grad": point.gradient,
        "value_fn": cost,
        "obj_fn": cost,
        "grad_fn": lambda phi, _: objective.at(phi).gradient,
    }
    update, failures = optax().with_extra_args_support(transformation).update, []
    for names in _KNOWN_NEEDS:
        try:
            updates, state = update(point.gradient, state, point.phi, **{name: extras[name] for name in names})
            return jnp.asarray(optax().apply_updates(point.phi, updates)), state
        except (TypeError, ValueError, AttributeError) as failure:
            failures.append(failure)
    raise ValueError(
        "this optax transformation needs more than gradfit gives: theta as one array, the gradient, the cost, and "
        f"functions for both. optax.lookahead, for one, needs two sets of parameters. It said: {failures[0]}"
    ) from failures[0]
