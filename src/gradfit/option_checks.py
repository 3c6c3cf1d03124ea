"""Whether one option's value is valid by itself."""

from typing import Any, Literal, TypeAlias, get_args

import jax
import numpy as np

from gradfit.core.batches import CountName
from gradfit.core.checks import check_choice, check_count, check_number, checked_dtype
from gradfit.core.losses import as_loss
from gradfit.core.methods import METHODS
from gradfit.core.preconditioner import PreconditionName
from gradfit.core.sampling import SamplingName
from gradfit.core.seeds import key_words
from gradfit.core.task import StopName
from gradfit.data.sources import Missing
from gradfit.penalties import check_bounds, check_strength

DirectName: TypeAlias = Literal["normal", "qr"]

DIRECT, IN_BATCHES = get_args(DirectName), ("sgd", "svrg")
_CHOICES = {
    "precondition": get_args(PreconditionName),
    "count": get_args(CountName),
    "sampling": get_args(SamplingName),
    "stop": get_args(StopName),
    "intercept": (True, False),
    "standardize": (True, False),
    "compress": (True, False),
    "missing": get_args(Missing),
}


def check_option(name: str, value: Any) -> None:
    if name in _CHOICES:
        check_choice(name, value, _CHOICES[name])
    elif name == "method" and not (hasattr(value, "init") and hasattr(value, "update")):
        check_choice(name, value, ("auto", *METHODS, *DIRECT), " or an optax transformation such as optax.adam(0.1)")
    elif name == "theta0" and isinstance(value, str):
        check_choice(name, value, ("zeros", "random"), " or an array")
    elif name == "learning_rate" and callable(value):
        if _traced_shape(value, (), np.int32) != ():
            raise ValueError(
                "a schedule must turn a step into one rate with jax.numpy: index a jnp.array, and branch with jnp.where"
            )
    elif name == "learning_rate":
        check_number(name, value, lambda rate: rate > 0, "a positive number")
    elif name == "momentum":
        check_number(name, value, lambda momentum: 0 <= momentum < 1, "at least 0 and below 1")
    elif name in ("l1", "l2"):
        check_strength(name, value)
    elif name == "bounds":
        check_bounds(value)
    elif name == "tol":
        check_number(name, value, lambda number: number >= 0, "a number, at least 0")
    elif name in ("max_steps", "batch_size", "history", "average") and not isinstance(value, bool):
        check_count(name, value, {"max_steps": 0, "batch_size": 1, "history": 4, "average": 1}[name])
    elif name == "seed":
        key_words(value)
    elif name == "dtype":
        checked_dtype(value)
    elif name == "loss" and not as_loss(value).is_convex and _traced_shape(value, (3, 2), np.float32) != (3, 2):
        raise ValueError("loss must be written with jax.numpy, and return one value for each residual")


def _traced_shape(function: Any, shape: tuple[int, ...], dtype: type) -> tuple[int, ...] | None:
    """Of its result. None if it can't be traced."""
    try:
        return getattr(jax.eval_shape(function, jax.ShapeDtypeStruct(shape, dtype)), "shape", None)
    except jax.errors.JAXTypeError:
        return None
