"""The one list of options: checked once, and then turned into what the loop needs. `fit` says what each means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jax.typing import DTypeLike

from gradfit.core.arrays import Array, Scalar, as_columns, as_step, namespace
from gradfit.core.averaging import Averaged
from gradfit.core.batches import Batches, CountName
from gradfit.core.checkpoint import Checkpoint
from gradfit.core.checks import checked_dtype
from gradfit.core.interior import InteriorPoint
from gradfit.core.losses import LossFunction, LossName, Pinball, as_loss
from gradfit.core.methods import METHODS, DescentName, Method, Tuning, UsersOptax
from gradfit.core.penalty import Penalty
from gradfit.core.preconditioner import PreconditionName
from gradfit.core.proximal import PROXIMAL_METHODS
from gradfit.core.sampling import Sampler, SamplingName
from gradfit.core.seeds import Seed, as_key, key_words
from gradfit.core.start import at_a_resistant_fit
from gradfit.core.stopping import default_tol
from gradfit.core.task import Recipe, Settings, StopName
from gradfit.limits import MAX_HISTORY_VALUES
from gradfit.option_checks import DIRECT, DirectName, Missing, check_option
from gradfit.penalties import Bounds, PerSlope, as_penalty, has_kinks, is_given
from gradfit.programs import compiled
from gradfit.protocols import JaxDevice, Optimizer, Schedule

MethodName: TypeAlias = DescentName | DirectName
Theta0: TypeAlias = Literal["zeros", "random"] | Scalar | Sequence[Any]
Columns: TypeAlias = str | int | Sequence[str | int]
Device: TypeAlias = Literal["cpu", "gpu"] | JaxDevice
Precision: TypeAlias = Literal["float64", "float32"] | type | np.dtype[Any]

_HISTORY_POINTS = 6_000  # more than a figure can show
_MOST_STEPS = 2**31 - 1
_RANDOM_START = 100  # the textbook's script draws its start from [0, 100)


@dataclass(frozen=True)
class Options:
    intercept: bool = True
    weights: Any = None
    l1: PerSlope = 0.0
    l2: PerSlope = 0.0
    bounds: Bounds | None = None
    standardize: bool = False
    loss: LossName | LossFunction = "squared"
    method: MethodName | Optimizer = "auto"
    learning_rate: Scalar | Schedule | None = None
    momentum: Scalar | None = None
    precondition: PreconditionName | None = None
    batch_size: int | None = None
    count: CountName = "epochs"
    sampling: SamplingName = "shuffle"
    average: bool | int = False
    compress: bool = True
    theta0: Theta0 | None = None
    seed: Seed = 0
    resume: Checkpoint | None = None  # of the model that the user gave
    validation: Any = None
    stop: StopName = "error"
    tol: Scalar | None = None
    max_steps: int | Array | None = None
    history: bool | int = False
    progress: bool | None = None
    target: Columns | None = None
    features: Columns | None = None
    missing: Missing | None = None
    categorical: Columns | None = None
    exclude: Columns | None = None
    na: Columns | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    device: Device | None = None
    dtype: Precision = "float64"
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

    def _check_combination(self) -> None:
        if not self.is_batched and (self.count != "epochs" or self.sampling != "shuffle"):
            raise ValueError("count and sampling apply only to mini-batches; give batch_size, or method='sgd'")
        if self.stop == "validation" and self.validation is None:
            raise ValueError("stop='validation' needs other rows, as validation=(X, y)")
        if self.has_kinks:
            self._check_kinks()
        if self.method == "auto" and self.momentum is None:
            return
        kind = METHODS.get(self.method, Method) if isinstance(self.method, str) else UsersOptax
        takes, name = (
            () if self.is_direct else kind.takes,
            self.method if isinstance(self.method, str) else "from optax",
        )
        if self.learning_rate is not None and "learning_rate" not in takes:
            raise ValueError(f"method {name} sets its own steps, so leave out learning_rate")
        if self.batch_size is not None and "batch_size" not in takes:
            raise ValueError(f"method {name} needs every row at each step, so leave out batch_size")
        if self.is_direct and (not self.compress or self.validation is not None):
            raise ValueError(
                f"method {name} takes no steps, so leave out {'validation' if self.compress else 'compress'}"
            )
        if self.average and "average" not in takes:
            raise ValueError(f"the steps of method {name} gain nothing from a mean, so leave out average")
        if self.momentum is not None and "momentum" not in takes:
            raise ValueError("momentum applies only to method='momentum' and method='nesterov'")
        if not self.is_squared and (self.is_direct or kind.needs_quadratic):
            raise ValueError(f"method {name} solves only the squared loss; use 'auto' or 'lbfgs'")

    def _check_kinks(self) -> None:
        if self.method not in ("auto", *PROXIMAL_METHODS) or self.is_batched or self.average:
            raise ValueError(
                "l1 and bounds need proximal steps on all the rows: method='auto', 'gd' or 'nesterov', "
                "without batch_size or average"
            )
        if self.is_pinball and self.bounds is not None:
            raise ValueError("bounds need a smooth loss, which the absolute and quantile losses are not")
        if self.is_pinball and not self.is_automatic:
            raise ValueError("proximal steps need a smooth loss; with l1, only the default method fits a quantile")
        if self.momentum is not None:
            raise ValueError("with l1 or bounds the momentum follows a schedule of its own, so leave it out")
        if self.precondition == "whiten":
            raise ValueError("whitening mixes the slopes, which l1 and bounds treat one by one; use 'scale' or 'none'")

    def penalty(self, features: int, spread: Array | None = None) -> Penalty:
        """`standardize` applies only if the columns' `spread` is given."""
        penalty = as_penalty(features, self.l1, self.l2, self.bounds)
        return penalty.standardized(spread) if self.standardize and spread is not None else penalty

    @cached_property
    def has_kinks(self) -> bool:
        return has_kinks(self.l1, self.bounds)

    @cached_property
    def has_ridge(self) -> bool:
        return is_given(self.l2)

    @cached_property
    def float_type(self) -> type[np.floating[Any]]:
        return checked_dtype(self.dtype)

    @cached_property
    def is_squared(self) -> bool:
        return as_loss(self.loss).is_quadratic

    @cached_property
    def is_pinball(self) -> bool:
        return isinstance(as_loss(self.loss).of, Pinball)

    @cached_property
    def may_take_passes(self) -> bool:
        """Whether a few passes over the rows will do for a loss that isn't squared, with none held in memory."""
        needs_the_loop = self.has_kinks or self.validation is not None or self.stop != "error" or bool(self.tol == 0)
        return self.is_automatic and not self.is_squared and self.compress and not needs_the_loop

    @cached_property
    def is_direct(self) -> bool:
        return self.method in DIRECT

    @cached_property
    def is_batched(self) -> bool:
        return self.batch_size is not None or self.method in ("sgd", "svrg")

    @cached_property
    def chooses_rate(self) -> bool:
        return isinstance(self.method, str) and self.learning_rate is None

    @property
    def chooses_momentum(self) -> bool:
        return self.method in ("momentum", "nesterov") and self.momentum is None

    @cached_property
    def corrects_batches(self) -> bool:
        """Whether it is SVRG. At a rate of our own, plain batches would never converge."""
        return self.is_batched and (self.method == "svrg" or self.chooses_rate)

    @cached_property
    def may_run_as_rows_arrive(self) -> bool:
        return self.is_batched and not self.corrects_batches and not self.costs_on_rows

    @cached_property
    def costs_on_rows(self) -> bool:
        """Whether the cost and its gradient over all the rows come from the rows themselves."""
        return not self.is_squared or not self.compress

    @property
    def keeps_history(self) -> bool:
        return bool(self.history) or self.validation is not None

    @property
    def steps_done(self) -> int:
        return self.resume.steps if self.resume else 0

    @cached_property
    def needs_rows(self) -> bool:
        """Whether compressed data won't do."""
        return self.is_batched or self.costs_on_rows

    @cached_property
    def is_automatic(self) -> bool:
        """Whether the user asked only for the answer, and not for a way to it."""
        is_steered = self.learning_rate is not None or self.precondition is not None or self.batch_size is not None
        return self.method == "auto" and not (is_steered or self._wants_a_path)

    @property
    def _wants_a_path(self) -> bool:
        """Whether the points on the way matter, so that a single step to the answer won't do."""
        return bool(self.average) or self.stop == "validation"

    def tolerance(self, dtype: DTypeLike | None = None) -> Scalar:
        return default_tol(self.float_type if dtype is None else dtype) if self.tol is None else self.tol

    def step_limit(self, rows: int = 0, is_compressed: bool = True, is_arriving: bool = False) -> int | Array:
        """Counted from the start of the run, if it is resumed. Left out, it is lower where steps read every row."""
        if self.max_steps is not None:
            more = self.max_steps
        elif is_arriving:  # one pass
            more = 1 if self.count == "epochs" else _MOST_STEPS
        elif self.is_batched:
            more = (10_000 if rows <= 1_000 else 1_000) * self.steps_per_epoch(rows)
        else:
            more = 100_000 if is_compressed and not self.needs_rows else 10_000
        return more if isinstance(more, jax.core.Tracer) else min(self.steps_done + int(more), _MOST_STEPS)

    def chosen_precondition(self, has_factor: bool) -> PreconditionName:
        if self.precondition is not None:
            return self.precondition
        if self.learning_rate is not None or not isinstance(self.method, str):
            return "none"  # so that the steps are the textbook's
        if self.has_kinks:
            return "scale"
        return "whiten" if self.method == "auto" and has_factor and not self._wants_a_path else "scale"

    def chosen_method(self, has_factor: bool) -> str:
        if self.method != "auto":
            return self.method if isinstance(self.method, str) else "optax"
        if self.is_batched:
            return "sgd"
        if self.learning_rate is not None or self._wants_a_path:
            return "gd"
        if self.has_kinks:
            return "interior point" if self.is_pinball else "proximal newton"
        if not self.is_squared:
            return "interior point" if self.is_pinball and self.precondition is None and has_factor else "lbfgs"
        return "gd" if self.chosen_precondition(has_factor) == "whiten" else "cg"

    def recipe(self, parameters: int, has_factor: bool = True) -> Recipe:
        method, loss = self._method(has_factor), as_loss(self.loss)
        needs_good_start = (
            has_factor
            and not (self.has_kinks and loss.is_convex)
            and (not loss.is_quadratic if self.is_automatic else loss.estimates_scale and self.chooses_rate)
        )
        return Recipe(
            method=method,
            precondition=self.chosen_precondition(has_factor),
            start=at_a_resistant_fit if needs_good_start else method.default_start,
            stop=self.stop,
            on_rows=self.costs_on_rows,
            history_points=self._history_points(parameters),
        )

    def settings(self, shape: tuple[int, int], dtype: DTypeLike, max_steps: int | Array) -> Settings:
        """For a theta of this shape. Fixed dtypes keep 1 and 1.0 from compiling twice."""
        rate = None if callable(self.learning_rate) else self.learning_rate
        tuning = Tuning(
            learning_rate=None if rate is None else _as_array(rate, dtype),
            momentum=None if self.momentum is None else _as_array(self.momentum, dtype),
            first_averaged=as_step(self.average) if self.average else None,
        )
        return Settings(
            loss=as_loss(self.loss),
            tuning=tuning,
            tol=_as_array(self.tolerance(dtype), dtype),
            max_steps=_as_array(max_steps, np.int32),
            theta0=self.start(shape, dtype),
            seed=key_words(self.seed) if self.is_batched else None,
            first_step=as_step(self.steps_done),
        )

    def steps_per_epoch(self, rows: int) -> int:
        return self.sampler.per_epoch(self.sampler.extent(rows)) if self.count == "batches" and rows else 1

    def _method(self, has_factor: bool) -> Method:
        shared: dict[str, Any] = {
            "chooses_rate": self.chooses_rate,
            "schedule": self.learning_rate if callable(self.learning_rate) else None,
            "in_batches": self.is_batched,
        }
        if isinstance(self.method, str):
            kinds = (PROXIMAL_METHODS if self.has_kinks else METHODS) | {"interior point": InteriorPoint}
            method = kinds[self.chosen_method(has_factor)](**shared)
        else:
            method = UsersOptax(**shared, given=self.method)
        if self.average:
            method = Averaged(**shared, inner=method)
        if not self.is_batched:
            return method
        return Batches(
            **shared,
            inner=method,
            sampler=self.sampler,
            count=self.count,
            corrects=self.corrects_batches,
            is_singly=self.count == "batches" and self.stop != "error",  # those rules look at every step
        )

    @property
    def sampler(self) -> Sampler:
        # With SVRG the rows left over are already in the anchor's gradient, and a short batch could be unstable.
        return Sampler(self.sampling, self.batch_size and int(self.batch_size), drops_rest=self.corrects_batches)

    def start(self, shape: tuple[int, int], dtype: DTypeLike) -> Array | None:
        if self.theta0 is None:
            return None
        if isinstance(self.theta0, str):
            return (
                _random_start(shape, dtype, key_words(self.seed)) if self.theta0 == "random" else np.zeros(shape, dtype)
            )
        theta0 = _as_array(self.theta0, dtype)
        if isinstance(theta0, np.ndarray) and not np.isfinite(theta0).all():
            raise ValueError("theta0 must be finite")
        if as_columns(theta0).shape not in ((), (shape[0], 1), shape):
            raise ValueError(
                f"theta0 must hold {shape[0]} values, the intercept first, but its shape is {theta0.shape}"
            )
        return namespace(theta0).broadcast_to(as_columns(theta0), shape)

    def _history_points(self, parameters: int) -> int:
        most = MAX_HISTORY_VALUES // parameters
        if self.keeps_history and isinstance(self.history, bool):  # a tenth of the limit, since the user named no size
            return min(_HISTORY_POINTS, max(most // 10, 4))
        if self.history > most:
            raise ValueError(f"history can keep at most {most:,} points of {parameters:,} parameters")
        return int(self.history)


DEFAULTS = {field.name: field.default for field in fields(Options)}
_ALL_DEFAULTS = Options()


def chosen(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The options among a call's arguments that differ from their defaults."""
    return {name: value for name, value in arguments.items() if name in DEFAULTS and _is_chosen(name, value)}


def _is_chosen(name: str, value: Any) -> bool:
    default = DEFAULTS[name]
    return value is not None and not (type(value) is type(default) and value == default)


def _as_array(value: Any, dtype: DTypeLike) -> Array:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return jax.numpy.asarray(value, dtype) if is_traced else np.asarray(value, dtype)


@partial(compiled, static=2)
def _random_start(shape: tuple[int, int], dtype: DTypeLike, seed: Array) -> Array:
    return jax.random.uniform(as_key(seed), shape, dtype, 0, _RANDOM_START)
