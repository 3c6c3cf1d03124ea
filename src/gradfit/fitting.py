"""`fit`: read the options, open the data, solve, and turn statuses into errors and warnings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import numpy as np

from gradfit.core.options import Options, checked_dtype
from gradfit.data.compressed import Compressed
from gradfit.data.devices import find_device
from gradfit.data.rows import Rows, refuse_tracers
from gradfit.data.sources import Data, Source, compressed_parts
from gradfit.data.streams import Stream
from gradfit.errors import ConvergenceWarning, DivergenceError, EmptyTableError, RankWarning
from gradfit.model import Model
from gradfit.model.evidence import Evidence
from gradfit.solve.solution import Solution, solve

_READING = ("weights", "target", "features", "missing")
_RUNNING = ("device", "dtype", "distributed", "progress")
_KNOWN = frozenset((*_READING, *_RUNNING, *(field.name for field in fields(Options))))
_DEFAULTS = Options()


def fit(X: Any, y: Any = None, **options: Any) -> Model:
    """Minimise J(θ) = Σ wᵢ·loss(h(xᵢ) − yᵢ) / Σ wᵢ + (l2/2)·‖θ₁…θₙ‖².

    With no options this returns the least-squares answer in float64, or warns that it could not.

    X is an array or a sparse matrix (with y), a data frame or one or more files, an iterable of (X, y) chunks,
    or the result of `compress`. The options, which docs/api.md describes:

    - the problem: `intercept`, `weights`, `l2`, `loss`
    - the descent: `method`, `learning_rate`, `momentum`, `precondition`, `batch_size`, `theta0`, `seed`
    - its end and its record: `stop`, `tol`, `max_steps`, `history`, `progress`
    - tables: `target`, `features`, `missing`
    - where: `device`, `dtype`, `distributed`

    >>> fit([1, 2, 3], [3, 5, 7]).theta
    array([1., 2.])
    """
    with opened(X, y, options) as job:
        solution = solve(job.data, job.options, job.dtype, job.progress)
        if solution.status == "diverged":
            raise _divergence(solution, job.options)
        model = job.model(solution)
    warn_of_rank(solution, model)
    if model.status == "stalled" or (model.status == "max_steps" and job.options.tol != 0):
        warnings.warn(_shortfall(model, job), ConvergenceWarning, stacklevel=2)
    return model


@dataclass(frozen=True)
class Job:
    """Checked options and opened data."""

    data: Data
    options: Options
    dtype: Any
    progress: bool | None

    def model(self, solution: Solution) -> Model:
        theta, history, options = solution.theta, solution.history, self.options
        source = solution.compressed or self.data
        assert not isinstance(source, Stream)
        is_exact = options.is_squared and self.dtype == np.float64
        evidence = Evidence(
            theta.astype(np.float64),
            solution.cost if is_exact else np.nan,
            float(options.l2),
            bool(options.intercept),
            self._caveat(solution),
            self._kept_rows(solution.compressed),
            solution.compressed,
            solution.whitening,
            solution.survey and solution.survey.condition,
        )
        if theta.shape[1] == 1:
            theta, history = theta[:, 0], history and history._replace(theta=history.theta[..., 0])
        return Model(
            theta.astype(self.dtype),
            *(solution.cost, solution.steps, solution.status, solution.method, solution.error),
            rows=source.used if isinstance(source, Rows) else source.rows,
            has_intercept=bool(options.intercept),
            history=history,
            omissions=source.omissions,
            schema=source.schema,
            evidence=evidence,
        )

    def _caveat(self, solution: Solution) -> str | None:
        if not self.options.is_squared:
            return "they hold only for the squared loss"
        if self.options.l2:
            return "a penalty biases the estimates"
        return None if solution.status == "converged" else "the fit did not converge"

    def _kept_rows(self, compressed: Compressed | None) -> Rows | Stream | None:
        if isinstance(self.data, Rows):
            return self.data.copy() if self.data.is_small else self.data
        if isinstance(self.data, Stream) and self.data.rereadable and compressed is not None:
            return self.data.in_schema(compressed.schema)
        return None


@contextmanager
def opened(X: Any, y: Any, given: dict[str, Any]) -> Iterator[Job]:
    """Inside, JAX works in 64 bits on the data's device. Both settings are local to this thread."""
    if not _KNOWN.issuperset(given):
        raise TypeError(f"unknown option {min(given.keys() - _KNOWN)!r}; the options are {', '.join(sorted(_KNOWN))}")
    refuse_tracers(X, y, *given.values())
    with jax.enable_x64(True):
        job = _job_across_hosts(X, y, given) if given.get("distributed") else _job(X, y, given)
        with jax.default_device(find_device(given.get("device")) or _home(job.data)):
            yield job


def _job(X: Any, y: Any, given: dict[str, Any]) -> Job:
    chosen = {name: value for name, value in given.items() if value is not None and name not in _READING + _RUNNING}
    options = Options(**chosen) if chosen else _DEFAULTS
    dtype = checked_dtype(given.get("dtype") or np.float64)
    if given.get("distributed") and options.needs_rows:
        raise ValueError("a distributed fit exchanges compressed data, so it takes no other loss and no mini-batches")
    source = Source(X, y, **{name: given.get(name) for name in _READING}, device=find_device(given.get("device")))
    return Job(source.open(revisited=options.needs_rows), options, dtype, given.get("progress"))


def _job_across_hosts(X: Any, y: Any, given: dict[str, Any]) -> Job:
    from gradfit.data import hosts

    hosts.connect()
    local: list[Job] = []

    def parts() -> Iterator[Compressed]:  # lazy, so that every kind of bad input reaches the other processes
        with suppress(EmptyTableError):
            local.extend([] if X is None else [_job(X, y, given)])
        if not local:  # this process brings no rows
            local.append(_job([], None, {**given, "weights": None}))
        yield from compressed_parts(local[0].data, local[0].progress)

    total = hosts.merged_across_hosts(parts())
    return replace(local[0], data=total)


def _home(data: Data) -> Any:
    if isinstance(data, Rows) and isinstance(data.X, jax.Array):
        return min(data.X.devices(), key=lambda device: device.id)
    return None if jax.default_backend() == "cpu" and jax.process_count() == 1 else find_device("cpu")


def warn_of_rank(solution: Solution, model: Model) -> None:
    found = solution.whitening or solution.survey
    assert found is not None
    (columns,) = found.undetermined[1:].nonzero()
    if len(columns):
        names = model.names
        listed = ", ".join(f"X[:, {c}] ({names[c]})" if model.schema is None else repr(names[c]) for c in columns[:20])
        listed += f" and {len(columns) - 20:,} more" * (len(columns) > 20)
        cause = "more than the rows can determine" if model.rows <= len(names) else "constant or collinear"
        remedy = "the slopes of least norm were returned" if solution.is_least_norm else "their slopes are not unique"
        warnings.warn(f"these columns are {cause}, so {remedy}: {listed}", RankWarning, stacklevel=3)


def _divergence(solution: Solution, options: Options) -> DivergenceError:
    if not solution.steps:
        return DivergenceError("the cost is not finite at the start; rescale y, or check theta0 and the loss")
    method = options.method if options.method in ("momentum", "nesterov") else "full-batch gradient descent"
    return DivergenceError(
        f"the cost blew up by step {solution.steps:,}. The largest stable learning rate for {method} here is "
        f"{solution.stable_rate:.4g}{', and small batches need far less' * options.is_batched}; "
        "lower learning_rate, or leave it out",
        solution.stable_rate,
    )


def _shortfall(model: Model, job: Job) -> str:
    tol = job.options.tolerance(job.dtype)
    found = f"the estimated relative error in theta is {model.error:.1e}, against tol={tol:.1e}"
    if model.status == "max_steps":
        return f"not converged after {model.steps:,} steps: {found}; raise max_steps, or leave the method to 'auto'"
    remedy = "raise tol, drop nearly collinear columns or add a penalty with l2"
    if not job.options.is_automatic:
        remedy = "leave the method to 'auto', which can use doubled precision, or raise tol"
    return f"not converged, and more steps would not help: {found}; {remedy}"
