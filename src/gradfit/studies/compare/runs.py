"""Single calls to `fit`, watched through the driver: for their time, or for their path."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.arrays import as_columns
from gradfit.core.result import Result
from gradfit.data.other_rows import mean_squared_errors
from gradfit.data.synthetic_data import Synthetic
from gradfit.errors import ConvergenceWarning, DivergenceError, RankWarning
from gradfit.fitting import fit
from gradfit.model import Model
from gradfit.model.evidence import Evidence
from gradfit.solve.driver import WATCHER, Watcher
from gradfit.studies.compare.placing import Placed
from gradfit.studies.compare.results import Trace

_TRACE_POINTS = 32  # evenly spaced, and as many again geometrically, so that either kind of axis is filled


class Run(NamedTuple):
    model: Model | None  # None if it diverged or was cut off
    seconds: float
    clock: dict[int, float]  # the seconds at some steps, from step 0 on; empty if it ended in one call
    is_cut_off: bool

    @property
    def has_diverged(self) -> bool:
        return self.model is None and not self.is_cut_off


class Reference(NamedTuple):
    """What a θ is measured against."""

    best: Model
    population: Synthetic | None

    def measure(self, theta: np.ndarray, cost: float) -> tuple[float, float, float]:
        """The error, the cost above the least, and the excess risk."""
        exact = self.best.theta
        theta = np.asarray(theta, float)[: len(exact)].reshape(exact.shape)
        with np.errstate(all="ignore"):  # theta may be on its way to blowing up
            if math.isnan(cost):  # the loop left it out
                cost = self._squared_cost(as_columns(theta))
            error = np.linalg.norm(theta - exact) / (np.linalg.norm(exact) or 1)
            risk = math.nan if self.population is None else self.population.excess_risk(theta)
        return float(error), cost - self.best.cost, float(risk)

    def _squared_cost(self, theta: np.ndarray) -> float:
        evidence, checkpoint = self.best.evidence, self.best.checkpoint
        if not (isinstance(evidence, Evidence) and checkpoint and (data := evidence.compressed or evidence.data)):
            return math.nan
        return float((mean_squared_errors(theta, data) / 2 + checkpoint.penalty.cost(theta)).sum())


def timed_run(data: Placed, options: Mapping[str, Any], time_limit: float | None) -> Run:
    stopwatch = _Stopwatch(math.inf if time_limit is None else time_limit)
    model = watched_fit(data, options, stopwatch)
    return Run(model, stopwatch.elapsed(), stopwatch.clock, stopwatch.has_cut_off)


def trace(data: Placed, options: Mapping[str, Any], run: Run, reference: Reference) -> Trace:
    """Pausing to measure would slow a timed run, so its steps are taken again, and their times read off its clock."""
    recorder = _Recorder(max(run.clock, default=0), run.is_cut_off, reference)
    if run.clock:
        watched_fit(data, options, recorder)
    points = recorder.points
    if run.model is not None:  # refinement may have gone on from the loop's last point
        points[run.model.steps] = reference.measure(run.model.theta, run.model.cost)
    steps = np.array(list(points))
    seconds = np.interp(steps[:-1], list(run.clock), list(run.clock.values())) if run.clock else np.empty(0)
    error, cost, excess_risk = np.transpose(list(points.values()))
    return Trace(steps, np.append(seconds, run.seconds), error, cost, excess_risk)


def watched_fit(data: Placed, options: Mapping[str, Any], watcher: Watcher | None) -> Model | None:
    """None if it diverged, or the watcher cut it off."""
    token = WATCHER.set(watcher)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.simplefilter("ignore", RankWarning)
            return fit(data.X, data.y, **{"weights": data.weights, **options})
    except (DivergenceError, _CutOffError):
        return None
    finally:
        WATCHER.reset(token)


class _CutOffError(Exception):
    """Ends the whole fit. If only its loop ended, the default would go on to try another route."""


class _Stopwatch:
    pauses: Sequence[int] = (0,)  # which parts the preparation from the steps

    def __init__(self, time_limit: float) -> None:
        self.time_limit, self.has_cut_off = time_limit, False
        self.clock: dict[int, float] = {}
        self.began = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    def see(self, result: Result) -> None:
        step, seconds = int(result.steps), self.elapsed()
        if step == 0:  # the default may start again by another route
            self.clock = {}
        self.clock[step] = seconds
        if seconds > self.time_limit and result.status.name == "running":
            self.has_cut_off = True
            raise _CutOffError


class _Recorder:
    def __init__(self, steps: int, is_cut_off: bool, reference: Reference) -> None:
        spaced = np.append(np.linspace(0, steps, _TRACE_POINTS), np.geomspace(1, max(steps, 1), _TRACE_POINTS))
        self.pauses: Sequence[int] = np.unique(spaced.round().astype(int)).tolist()
        self.last_step, self.reference = steps if is_cut_off else math.inf, reference
        self.points: dict[int, tuple[float, float, float]] = {}

    def see(self, result: Result) -> None:
        step = int(result.steps)
        if step == 0:
            self.points = {}
        if any(max(self.points, default=-1) < pause <= step for pause in self.pauses):  # a stride may pass a pause
            self.points[step] = self.reference.measure(np.asarray(result.theta), float(result.cost))
        if step >= self.last_step:
            raise _CutOffError
