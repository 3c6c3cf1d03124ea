"""`fit`, which reads from top to bottom, and the arguments of a call that goes on from an earlier run."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from gradfit.core.losses import LossFunction, LossName
from gradfit.core.methods import Optimizer, Schedule
from gradfit.core.task import StopName
from gradfit.data.devices import Device
from gradfit.data.given import Columns, DataLike, Missing, ValidationLike
from gradfit.data.tables import DecimalMark, Lines
from gradfit.job import opened
from gradfit.linalg.preconditioner import PreconditionName
from gradfit.messages import outcome, reported
from gradfit.methods.batches import CountName, SamplingName
from gradfit.methods.schedules import is_constant
from gradfit.model import Model
from gradfit.options import DEFAULTS, DIRECT, MethodName
from gradfit.routes import routes
from gradfit.solve import Theta0
from gradfit.solve.running import solved
from gradfit.spec import Bounds, PerSlope
from gradfit.support.checks import Arguments, Precision, Seed, as_integer, lists_its_options
from gradfit.support.jax_settings import own_settings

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
        return earlier is not None and is_constant(earlier) == is_constant(given)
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


@lists_its_options
@resumable
def fit(
    X: DataLike | None,
    y: ArrayLike | None = None,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    l1: PerSlope = 0.0,
    l2: PerSlope = 0.0,
    bounds: Bounds | None = None,
    standardize: bool | None = False,
    loss: LossName | LossFunction = "squared",
    method: MethodName | Optimizer = "auto",
    learning_rate: Schedule | None = None,
    momentum: Schedule | None = None,
    precondition: PreconditionName | None = None,
    batch_size: int | None = None,
    count: CountName = "epochs",
    sampling: SamplingName = "shuffle",
    average: bool | int = False,
    compress: bool = True,
    theta0: Theta0 | None = None,
    seed: Seed = 0,
    resume: Model | None = None,
    validation: ValidationLike | None = None,
    stop: StopName = "error",
    tol: float | None = None,
    max_steps: int | None = None,
    history: bool | int = False,
    progress: bool | None = None,
    target: Columns | None = None,
    features: Columns | None = None,
    missing: Missing | None = None,
    categorical: Columns | None = None,
    exclude: Columns | None = None,
    na: Columns | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    lines: Lines | None = None,
    decimal: DecimalMark | None = None,
    device: Device | None = None,
    dtype: Precision = "float64",
    distributed: bool = False,
) -> Model:
    """Minimise J(θ) = Σ wᵢ·loss(θ₀ + θ·xᵢ − yᵢ) / Σ wᵢ + l1·‖θ₁…θₙ‖₁ + (l2/2)·‖θ₁…θₙ‖².

    With no options this returns the least-squares answer in float64, or warns that it could not.

    Args:
        X: an array or a sparse matrix, a data frame, one or more files, (X, y) chunks, or the result of `compress`.
        y: (m,), or (m, k) for k targets. Leave it out if X holds the targets too.
        intercept: whether to fit θ₀.
        weights: one for each row, or the name of a column.
        l1, l2: the lasso's penalty and the ridge's. Each is a number, or holds one for each slope.
        bounds: (lower, upper) on the slopes. Each is a number, holds one for each slope, or is None.
        standardize: whether to penalise the slopes of standardized columns. θ stays in your units.
        loss: "squared", "huber", "absolute", `huber(threshold)`, `quantile(q)`, or a JAX function of the residuals.
        method: a name, an optax transformation, or a function from a rate to one, such as `optax.adam`.
            "auto" chooses the fastest way to the answer.
        learning_rate: α in θ ← θ − α∇J: a number, an optax schedule, or an array with one for each update, which
            repeats when it runs out. Left out, it comes from the curvature.
        momentum: for "momentum" and "nesterov", in the same forms. Left out, it comes from the curvature.
        precondition: the change of variables that the method sees. With a rate of yours, the default is "none".
        batch_size: the rows in each mini-batch.
        count: whether a step, for `max_steps` and the history, is one of the "epochs" or one of the "batches".
        sampling: whether each epoch is a new "shuffle", is drawn with "replace"ment, or keeps the rows "ordered".
        average: True to return the mean of the iterates after each update, or the first update to count in it.
        compress: whether steps may run on a few rows that have the same cost. If not, each reads all the rows.
        theta0: the start, as an array or "random".
        seed: for a random start, and for shuffling batches.
        resume: a model whose run to go on with, for `max_steps` more. Options that are left out are that run's.
        validation: other rows, as (X, y) or as anything that holds its own targets. The history gets their cost.
        stop: what `tol` bounds: the relative "error" in θ, or the "cost_change" in one step. With "validation", the
            run stops once that cost no longer falls, and returns its best point.
        tol: 1e-10, or 1e-4 in float32. With 0, exactly `max_steps` steps are taken.
        max_steps: the most steps to take.
        history: whether to keep the path, or how many of its points.
        progress: whether to show a bar on stderr. Left out, a slow fit shows one on a terminal.
        target, features: the columns of a table to predict, and to predict from.
        missing: whether to "drop" incomplete rows or "raise". Tables drop them, and arrays raise. With "level", a
            text column's missing cells are the level NA.
        categorical, exclude: the columns of a table to take as levels, and to leave out.
        na: the words that mark a missing cell, in place of the usual ones.
        encoding, sheet: of a text file that isn't UTF-8, and of a workbook.
        lines: (first, last) of a text file or a sheet, counted from 1 and with the header. None leaves an end open.
        decimal: the decimal mark, "," or ".", where a table leaves a doubt.
        device: where to work. Left out, where the data lies.
        dtype: of the descent and of theta.
        distributed: whether to fit the rows of every process together.

    >>> fit([1, 2, 3], [3, 5, 7]).theta
    array([1., 2.])
    """
    with opened(X, y, locals()) as job:
        spec, controls = job.options.parts()
        solution = solved(job.source, spec, routes(job.source.shape, job.options), controls)
        model, notices = outcome(job, solution)
    return reported(model, notices)
