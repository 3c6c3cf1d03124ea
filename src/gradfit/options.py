"""The one list of options, and their checks. `fit` says what each means."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from gradfit.core.losses import as_loss
from gradfit.core.methods import METHODS, DescentName, Method, Optimizer, UsersOptax
from gradfit.core.task import StopName
from gradfit.data.devices import Device
from gradfit.data.given import Columns, Missing
from gradfit.data.tables import DecimalMark, Lines
from gradfit.linalg.preconditioner import PreconditionName
from gradfit.methods.batches import CountName, SamplingName
from gradfit.methods.proximal import PROXIMAL_METHODS
from gradfit.methods.schedules import check_schedule
from gradfit.solve import Controls
from gradfit.spec import Spec, check_bounds, check_strength
from gradfit.support.checks import check_choice, check_count, check_number, checked_dtype, key_words, traced_shape

DirectName: TypeAlias = Literal["normal", "qr"]
MethodName: TypeAlias = DescentName | DirectName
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


@dataclass(frozen=True)
class Options(Spec, Controls):
    """Beside what to minimise and the controls: the user's wishes for the route, and what the data is."""

    method: MethodName | Optimizer = "auto"
    precondition: PreconditionName | None = None
    batch_size: int | None = None
    count: CountName = "epochs"
    sampling: SamplingName = "shuffle"
    compress: bool = True
    weights: Any = None
    target: Columns | None = None
    features: Columns | None = None
    missing: Missing | None = None
    categorical: Columns | None = None
    exclude: Columns | None = None
    na: Columns | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    lines: Lines | None = None
    decimal: DecimalMark | None = None
    device: Device | None = None
    distributed: bool = False

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Options":
        """Those among a call's arguments, checked. None stands for the default."""
        given = chosen(arguments)
        if not given:
            return _ALL_DEFAULTS
        for name, value in given.items():
            check_option(name, value)
        options = cls(**given)
        options._check_combination()
        return options

    def parts(self) -> tuple[Spec, Controls]:
        """All that a solver may know of the options."""
        spec, controls = (
            {field.name: getattr(self, field.name) for field in fields(kind)} for kind in (Spec, Controls)
        )
        return Spec(**spec), Controls(**controls)

    def _check_combination(self) -> None:
        has_batches, takes_no_steps = self.batch_size is not None or self.method in IN_BATCHES, self.method in DIRECT
        if not has_batches and (self.count != "epochs" or self.sampling != "shuffle"):
            raise ValueError("count and sampling apply only to mini-batches; give batch_size, or method='sgd'")
        if self.stop == "validation" and self.validation is None:
            raise ValueError("stop='validation' needs other rows, as validation=(X, y)")
        if self.has_kinks:
            self._check_kinks()
        traits = (METHODS.get(self.method, Method) if isinstance(self.method, str) else UsersOptax).traits
        takes, name = (
            () if takes_no_steps else traits.takes,
            self.method if isinstance(self.method, str) else "from optax",
        )
        if callable(self.method) and self.learning_rate is None:
            raise ValueError("this method is a function of the rate, so give a learning_rate; `sweep` tries several")
        if self.learning_rate is not None and ("learning_rate" not in takes or _is_transformation(self.method)):
            raise ValueError(f"method {name} sets its own steps, so leave out learning_rate")
        if self.batch_size is not None and "batch_size" not in takes:
            raise ValueError(f"method {name} needs every row at each step, so leave out batch_size")
        if takes_no_steps and (not self.compress or self.validation is not None):
            raise ValueError(
                f"method {name} takes no steps, so leave out {'validation' if self.compress else 'compress'}"
            )
        if self.average and "average" not in takes:
            raise ValueError(f"the steps of method {name} gain nothing from a mean, so leave out average")
        if self.momentum is not None and "momentum" not in takes:
            raise ValueError("momentum applies only to method='momentum' and method='nesterov'")
        if not self.is_squared and (takes_no_steps or traits.needs_quadratic):
            raise ValueError(f"method {name} solves only the squared loss; use 'auto' or 'lbfgs'")

    def _check_kinks(self) -> None:
        if self.method not in ("auto", *PROXIMAL_METHODS) or self.batch_size is not None or self.average:
            raise ValueError(
                "l1 and bounds need proximal steps on all the rows: method='auto', 'gd' or 'nesterov', "
                "without batch_size or average"
            )
        if self.is_pinball and self.bounds is not None:
            raise ValueError("bounds need a smooth loss, which the absolute and quantile losses are not")
        is_steered = self.learning_rate is not None or self.precondition is not None or self.stop == "validation"
        if self.is_pinball and (is_steered or self.method != "auto"):
            raise ValueError("proximal steps need a smooth loss; with l1, only the default method fits a quantile")
        if self.momentum is not None:
            raise ValueError("with l1 or bounds the momentum follows a schedule of its own, so leave it out")
        if self.precondition == "whiten":
            raise ValueError("whitening mixes the slopes, which l1 and bounds treat one by one; use 'scale' or 'none'")


DEFAULTS = {field.name: field.default for field in fields(Options)}
_ALL_DEFAULTS = Options()


def chosen(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The options among a call's arguments that differ from their defaults."""
    return {name: value for name, value in arguments.items() if name in DEFAULTS and _is_chosen(name, value)}


def _is_chosen(name: str, value: Any) -> bool:
    default = DEFAULTS[name]
    return value is not None and not (type(value) is type(default) and value == default)


def check_option(name: str, value: Any) -> None:
    if name in _CHOICES:
        check_choice(name, value, _CHOICES[name])
    elif name == "method" and callable(value):
        if traced_shape(partial(_rate_if_it_suits, value), (), np.float32) != ():
            raise ValueError("a function as method must turn a rate into an optax transformation, with jax.numpy alone")
    elif name == "method" and not _is_transformation(value):
        check_choice(name, value, ("auto", *METHODS, *DIRECT), " or an optax transformation such as optax.adam(0.1)")
    elif name == "theta0" and isinstance(value, str):
        check_choice(name, value, ("zeros", "random"), " or an array")
    elif name in ("learning_rate", "momentum"):
        check_schedule(name, value)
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
    elif name == "loss" and not as_loss(value).is_convex and traced_shape(value, (3, 2), np.float32) != (3, 2):
        raise ValueError("loss must be written with jax.numpy, and return one value for each residual")


def _is_transformation(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")


def _rate_if_it_suits(function: Any, rate: Any) -> Any:
    return rate if _is_transformation(function(rate)) else None
