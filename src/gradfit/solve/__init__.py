"""The solvers and their parts. This file has all that a solver is told.

Start at running.py, whose `in_the_loop` is the usual solver. The others are in the files that routes.py imports.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradfit.core.curvature import Start, at_zero
from gradfit.core.history import History
from gradfit.core.losses import as_loss
from gradfit.core.methods import Method, Schedule, Tuning
from gradfit.core.objective import Place
from gradfit.core.penalty import Penalty
from gradfit.core.stopping import default_tol
from gradfit.core.task import ALL_ROWS, Recipe, Settings, StopName
from gradfit.data.source import Source
from gradfit.errors import MAX_HISTORY_VALUES
from gradfit.linalg import Array, Scalar, as_columns, as_key, as_step, namespace
from gradfit.linalg.preconditioner import Precondition
from gradfit.methods.batches import Batches
from gradfit.methods.schedules import as_schedule
from gradfit.spec import Spec
from gradfit.support.checks import Precision, Seed, checked_dtype, key_words
from gradfit.support.programs import compiled

Theta0: TypeAlias = Literal["zeros", "random"] | Scalar | Sequence[Any]
FormName: TypeAlias = Literal["rows alone", "matrix-free", "bytes", "float32 cholesky", "cholesky", "qr", "compressed"]
MOST_STEPS = 2**31 - 1
COMPRESSED_STEPS = 100_000  # the limit, if none is given, where a step is cheap
_HISTORY_POINTS = 6_000  # more than a figure can show
_RANDOM_START = 100  # the textbook's script draws its start from [0, 100)


class Checkpoint(NamedTuple):
    arguments: Mapping[str, Any]  # the options that the run was given
    theta: np.ndarray
    steps: int
    history: History | None
    penalty: Penalty
    outline: np.ndarray  # a few numbers that tell its rows from others
    state: Any  # the loop's, or None where θ is all that the method remembers
    place: Place


@dataclass(frozen=True)
class Controls:
    """The numbers that steer a run, and what it is to keep."""

    learning_rate: Schedule | None = None
    momentum: Schedule | None = None
    average: bool | int = False
    theta0: Theta0 | None = None
    seed: Seed = 0
    resume: Checkpoint | None = None  # of the model that the user gave
    validation: Any = None
    stop: StopName = "error"
    tol: Scalar | None = None
    max_steps: Any = None
    history: bool | int = False
    progress: bool | None = None
    dtype: Precision = "float64"

    @cached_property
    def float_type(self) -> type[np.floating[Any]]:
        return checked_dtype(self.dtype)

    @property
    def keeps_history(self) -> bool:
        return bool(self.history) or self.validation is not None

    @property
    def steps_done(self) -> int:
        return self.resume.steps if self.resume else 0

    def tolerance(self, dtype: DTypeLike | None = None) -> Any:
        return default_tol(self.float_type if dtype is None else dtype) if self.tol is None else self.tol

    def step_limit(self, usual: int = COMPRESSED_STEPS) -> Any:
        """Counted from the start of the run, if it is resumed."""
        more = usual if self.max_steps is None else self.max_steps
        return more if isinstance(more, jax.core.Tracer) else min(self.steps_done + int(more), MOST_STEPS)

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

    def history_points(self, parameters: int) -> int:
        most = MAX_HISTORY_VALUES // parameters
        if self.keeps_history and isinstance(self.history, bool):  # a tenth of the limit, since the user named no size
            return min(_HISTORY_POINTS, max(most // 10, 4))
        if self.history > most:
            raise ValueError(f"history can keep at most {most:,} points of {parameters:,} parameters")
        return int(self.history)


class Route(NamedTuple):
    """How a fit runs. routes.py decides all of it."""

    name: str  # as the model reports it
    solver: Callable[[Source, "Plan"], Any]  # it gives a `Solution`, or None if the data doesn't suit the route
    form: FormName  # that the rows take
    method: Method
    precondition: Precondition
    start: Start = at_zero
    batches: Batches | None = None
    chooses_rate: bool = True
    is_automatic: bool = False  # whether the user asked only for the answer, and not for a way to it
    is_direct: bool = False  # whether the factor's own optimum is the answer
    on_rows: bool = False  # whether the cost must be worked out on the rows themselves
    pads_rows: bool = True  # or leaves them to NumPy; not if the user wants to time `jax.grad` on them
    usual_steps: int = COMPRESSED_STEPS  # the limit, if none is given
    allowed_error: float = 0.0  # in theta, from a Cholesky factor
    probe_steps: int = 0  # that the matrix-free form may spend on finding the curvature
    has_fallback: bool = True  # whether a factor can follow that form
    if_collinear: Precondition | None = None  # in that form, since scaling would change which slopes have least norm
    refines: bool = False  # whether steps on the rows may follow the loop
    is_retry: bool = False  # whether it is tried after a route that fell short, and not only after one that didn't suit
    surveys: bool = False  # whether a stream is read once before any step
    inner: tuple["Route", ...] = ()  # for the smaller fits that its solver makes


class Plan(NamedTuple):
    spec: Spec
    route: Route
    controls: Controls

    @property
    def step_limit(self) -> Any:
        return self.controls.step_limit(self.route.usual_steps)

    def recipe(self, parameters: int, **found: Any) -> Recipe:
        """For the compiled loop. `found` holds what only the prepared data can tell."""
        _, route, controls = self
        return Recipe(
            method=route.method,
            precondition=found.pop("precondition", route.precondition),
            start=route.start,
            stop=controls.stop,
            history_points=controls.history_points(parameters),
            pace=route.batches or ALL_ROWS,
            chooses_rate=route.chooses_rate,
            on_rows=route.on_rows,
            **found,
        )

    def settings(self, shape: tuple[int, int], dtype: DTypeLike) -> Settings:
        """For a theta of this shape. Fixed dtypes keep 1 and 1.0 from compiling twice."""
        spec, route, controls = self
        rate, momentum = (
            None if given is None else as_schedule(given, dtype)
            for given in (controls.learning_rate, controls.momentum)
        )
        tuning = Tuning(rate, momentum, first_averaged=as_step(controls.average) if controls.average else None)
        return Settings(
            loss=as_loss(spec.loss),
            tuning=tuning,
            tol=_as_array(controls.tolerance(dtype), dtype),
            max_steps=_as_array(self.step_limit, np.int32),
            theta0=controls.start(shape, dtype),
            seed=key_words(controls.seed) if route.batches else None,
            first_step=as_step(controls.steps_done),
        )


def _as_array(value: Any, dtype: DTypeLike) -> Any:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return None if value is None else (jnp if is_traced else np).asarray(value, dtype)


@partial(compiled, static=2)
def _random_start(shape: tuple[int, int], dtype: DTypeLike, seed: Array) -> Array:
    return jax.random.uniform(as_key(seed), shape, dtype, 0, _RANDOM_START)
