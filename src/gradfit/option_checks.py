"""Whether one option's value is valid by itself."""

from contextlib import suppress
from typing import Any, Literal, TypeAlias, get_args

import jax
import numpy as np

from gradfit.core.batches import CountName
from gradfit.core.checks import check_choice, check_count, check_number, checked_dtype
from gradfit.core.losses import LossFunction, as_loss
from gradfit.core.methods import METHODS
from gradfit.core.preconditioner import PreconditionName
from gradfit.core.sampling import SamplingName
from gradfit.core.seeds import key_words
from gradfit.core.task import StopName
from gradfit.penalties import check_bounds, check_strength

DirectName: TypeAlias = Literal["normal", "qr"]
Missing: TypeAlias = Literal["drop", "raise"]

DIRECT = get_args(DirectName)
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
    elif name == "learning_rate" and not callable(value):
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
    elif name == "loss" and not as_loss(value).is_convex:
        _check_loss(value)


def _check_loss(loss: LossFunction | Any) -> None:
    residuals = jax.ShapeDtypeStruct((3, 2), np.float32)
    with suppress(jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
        if jax.eval_shape(loss, residuals).shape == residuals.shape:
            return
    raise ValueError("loss must be written with jax.numpy, and return one value for each residual")
