"""What `compare` returns: the measurements, and the known rates of convergence to set beside them."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import numpy as np

from gradfit.core.result import StatusName
from gradfit.data.synthetic_data import Synthetic
from gradfit.linalg import Array
from gradfit.model import Model
from gradfit.model.storage import for_json
from gradfit.options import Options
from gradfit.support.jax_settings import own_settings
from gradfit.support.output import aligned, counted, number, printable

Ending: TypeAlias = StatusName | Literal["time_limit", "inexact", "failed"]  # the last two are outside solvers'
Form: TypeAlias = Literal["compressed", "all rows", "direct", "outside", "mixed"]  # "mixed" only where the seeds differ
_TIMING_KEYS = (
    *("method", "form", "precondition", "learning_rate", "seconds", "median", "quartiles", "compile_seconds"),
    *("steps", "error", "memory", "status", "failure"),
)


class Trace(NamedTuple):
    """Points along one run. A method that ends in one call has only its last."""

    steps: np.ndarray
    seconds: np.ndarray  # since `fit` was called
    error: np.ndarray
    cost: np.ndarray  # above the least
    excess_risk: np.ndarray  # NaN unless the data is synthetic


class Trial(NamedTuple):
    """One method on one seed."""

    seed: int | None
    form: Form
    seconds: list[float]  # of every warm call to `fit`; none if it diverged
    steps: int
    error: float  # ‖θ − θ*‖ / ‖θ*‖, where θ* is the default fit
    status: Ending
    tol: float
    known_rate: float  # by which theory says each step shrinks the error, or NaN
    trace: Trace
    expected_risk: Any = None  # at the trace's steps, where theory knows the mean of its excess risk


@dataclass(frozen=True)
class Timing:
    """How one method did, over all seeds and repeats."""

    method: str
    compile_seconds: float  # what the first call took beyond a warm one
    memory: int  # peak bytes beyond the data
    trials: list[Trial] = field(repr=False)
    precondition: str | None = None  # as in the model; None for a direct method, or where it wasn't recorded
    learning_rate: float | None = None  # as given, chosen or tuned, if it is one number
    failure: str | None = None  # what an outside solver raised

    @property
    def form(self) -> Form:
        """What the steps read."""
        return self.trials[0].form if len({trial.form for trial in self.trials}) == 1 else "mixed"

    @property
    def label(self) -> str:
        return f"{self.method} ({self.form})" if self.takes_steps else self.method

    @property
    def takes_steps(self) -> bool:
        return self.form not in ("direct", "outside")

    @property
    def times(self) -> list[float]:
        return [seconds for trial in self.trials for seconds in trial.seconds]

    @property
    def seconds(self) -> float:
        """Of the fastest warm call."""
        return min(self.times, default=math.nan)

    @property
    def median(self) -> float:
        return statistics.median(self.times or [math.nan])

    @property
    def quartiles(self) -> tuple[float, float]:
        """The middle half of the times lies between these."""
        lower, upper = np.quantile(self.times or [math.nan], [0.25, 0.75]).tolist()
        return lower, upper

    @property
    def steps(self) -> int:
        """The median."""
        return round(statistics.median(trial.steps for trial in self.trials))

    @property
    def error(self) -> float:
        """The largest."""
        return float(np.max([trial.error for trial in self.trials]))

    @property
    def status(self) -> Ending:
        """It has converged only if it did with every seed. Otherwise this is its most common other ending."""
        others: list[Ending] = [trial.status for trial in self.trials if trial.status != "converged"]
        return statistics.mode(others) if others else "converged"


class Setup(NamedTuple):
    """What was asked for."""

    data: str  # in words, if it is synthetic
    tol: float
    seeds: int
    repeats: int
    time_limit: float | None


@dataclass(frozen=True, repr=False)
class Comparison(Sequence[Timing]):
    """A `Timing` for each method, by position, by name or by label."""

    rows: int
    features: int
    timings: list[Timing]
    device: str  # "cpu", or the card's name
    condition: float  # of X once centred and scaled, as measured; the median over the seeds
    setup: Setup
    machine: dict[str, Any]

    def __len__(self) -> int:
        return len(self.timings)

    @overload
    def __getitem__(self, key: int | str) -> Timing: ...
    @overload
    def __getitem__(self, key: slice) -> list[Timing]: ...
    def __getitem__(self, key: int | str | slice) -> Timing | list[Timing]:
        if not isinstance(key, str):
            return self.timings[key]
        for timing in self:
            if key in (timing.method, timing.label):
                return timing
        raise KeyError(f"there is no method {key!r}, only {[timing.label for timing in self]}")

    @property
    def conditions(self) -> list[str]:
        """Phrases for a caption, the size first."""
        data, tol, seeds, repeats, _ = self.setup
        processor = f"{self.machine['processor']}, {counted(self.machine['cores'], 'core')}"
        phrases = [
            f"{self.rows:,} × {self.features:,}",
            *data.split("; "),
            f"tol {tol:g}",
            self._preconditioning,
            f"{counted(seeds, 'seed')} × {counted(repeats, 'repeat')}",
            processor if self.device == "cpu" else self.device,
            f"JAX {self.machine['versions']['jax']}",
        ]
        return [phrase for phrase in phrases if phrase]

    @property
    def _preconditioning(self) -> str:
        ways = {timing.method: timing.precondition for timing in self if timing.precondition}
        others = [f"{method}: {way}" for method, way in ways.items() if way != "none"]
        if not others:
            return "no preconditioning" if ways else ""
        return f"preconditioning ({', '.join(others + ['others: none'] * (len(others) < len(ways)))})"

    def __repr__(self) -> str:
        size, *others = self.conditions
        header = [
            f"{size} on {self.device}",
            "form",
            "precondition",
            "rate",
            "median (s)",
            "quartiles",
            "compile",
            "steps",
            "error",
            "memory (MB)",
            "status",
        ]
        notes = [phrase for phrase in others if phrase != self._preconditioning]
        if any(trial.status == "time_limit" for timing in self for trial in timing.trials):
            notes.append(f"cut off at {self.setup.time_limit:g} s")
        lines = ["; ".join(notes), *(f"{timing.method} failed: {timing.failure}" for timing in self if timing.failure)]
        return "\n".join([aligned([header, *map(_table_row, self)]), *map(printable, lines)])

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for NaN."""
        whole = {name: value for name, value in vars(self).items() if name != "timings"}
        return dict(for_json({**whole, "setup": self.setup._asdict(), "methods": [*map(_written_timing, self)]}))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Comparison":
        """The inverse of `to_dict`."""
        try:
            comparison = cls(
                rows=int(values["rows"]),
                features=int(values["features"]),
                timings=[_read_timing(method) for method in values["methods"]],
                device=values["device"],
                condition=_read_number(values["condition"]),
                setup=Setup(**values["setup"]),
                machine=values["machine"],
            )
            repr(comparison)  # which reads every part, so that a damaged one fails here
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise ValueError(f"this is not a comparison as gradfit writes one ({error!r})") from None
        return comparison


def _table_row(timing: Timing) -> list[str]:
    at_least = "> " if timing.status == "time_limit" else ""
    alike = sum(trial.status == timing.status for trial in timing.trials)
    return [
        timing.method,
        timing.form,
        timing.precondition or "-",
        number(timing.learning_rate or math.nan, 3),
        at_least + number(timing.median, 3),
        " to ".join(number(seconds, 3) for seconds in timing.quartiles) if len(timing.times) > 1 else "-",
        number(timing.compile_seconds, 2),
        "-" if timing.form == "outside" else f"{at_least}{timing.steps:,}",
        number(timing.error, 2),
        f"{timing.memory / 1e6:,.1f}",
        timing.status if alike == len(timing.trials) else f"{timing.status} in {alike} of {len(timing.trials)}",
    ]


def _written_timing(timing: Timing) -> dict[str, Any]:
    trials = [{**trial._asdict(), "trace": trial.trace._asdict()} for trial in timing.trials]
    for trial in trials:
        if trial["expected_risk"] is None:
            del trial["expected_risk"]
    return {**{name: getattr(timing, name) for name in _TIMING_KEYS}, "trials": trials}


def _read_number(value: float | None) -> float:
    return math.nan if value is None else float(value)


def _read_timing(values: Mapping[str, Any]) -> Timing:
    trials = [_read_trial(trial) for trial in values["trials"]]
    optional = map(values.get, ("precondition", "learning_rate", "failure"))
    return Timing(values["method"], _read_number(values["compile_seconds"]), values["memory"], trials, *optional)


def _read_trial(values: Mapping[str, Any]) -> Trial:
    numbers = {name: _read_number(values[name]) for name in ("error", "tol", "known_rate")}
    trace = Trace(*(np.array(values["trace"][name], int if name == "steps" else float) for name in Trace._fields))
    return Trial(**{**values, **numbers, "trace": trace})


def known_rate(model: Model) -> float:
    """The factor ρ by which each step shrinks the error in the end, on a quadratic. NaN where none is known.

    It is for the curvature and the constants of this fit.
    """
    method, alpha, beta = model.method.split()[-1], model.learning_rate, model.momentum or 0.0
    if method not in ("gd", "momentum", "nesterov", "cg") or model.curvature is None:
        return math.nan
    if model.batch_size or "averaged" in model.method or "proximal" in model.method:
        return math.nan
    if method == "cg":  # Chebyshev's bound, which few or clustered eigenvalues beat
        root = math.sqrt(model.curvature[1] / model.curvature[0])
        return (root - 1) / (root + 1)
    if alpha is None or (method != "gd" and model.momentum is None):  # a schedule
        return math.nan
    return max(_along(alpha * eigenvalue, beta, looks_ahead=method == "nesterov") for eigenvalue in model.curvature)


def expected_risks(model: Model | None, population: Synthetic | None, steps: Array) -> np.ndarray:
    """The exact mean at these steps of a fit. It is NaN unless that is plain SGD, and once its rows aren't fresh."""
    risks = np.full(len(steps), math.nan)
    if not (population and model and model.checkpoint and model.batch_size and model.precondition == "none"):
        return risks
    options = Options.of(model.checkpoint.arguments)
    is_plain = options.is_squared and not options.has_ridge and options.weights is None
    is_sgd = options.method in ("auto", "gd", "sgd") or (options.method == "momentum" and options.momentum is not None)
    if not (is_plain and is_sgd and options.learning_rate is not None and options.sampling != "replace"):
        return risks
    per_epoch = model.rows // model.batch_size
    updates = np.asarray(steps, int) * (per_epoch if options.count == "epochs" else 1)
    fresh = updates[updates <= per_epoch]
    with own_settings():
        start = model.history.theta[0] if model.history else options.start((len(model.theta), 1), np.float64)
    risks[: len(fresh)] = population.expected_risk(
        options.learning_rate,
        fresh.max(initial=0),
        batch_size=model.batch_size,
        momentum=0 if options.momentum is None else options.momentum,
        average=options.average,
        theta0=None if start is None else np.ravel(start),
        intercept=options.intercept,
    )[fresh]
    return risks


def steps_to(tol: float, rate: float) -> float:
    """The k at which ρᵏ = tol. NaN if there is none."""
    return math.log(tol) / math.log(rate) if 0 < rate < 1 and tol > 0 else math.nan


def _along(step: float, beta: float, looks_ahead: bool) -> float:
    """Along an eigenvector, where `step` is αλ, the error obeys eₖ₊₁ = a·eₖ − b·eₖ₋₁. Plain descent has β = 0."""
    a, b = ((1 + beta) * (1 - step), beta * (1 - step)) if looks_ahead else (1 + beta - step, beta)
    return float(abs(np.roots([1, -a, b])).max())
