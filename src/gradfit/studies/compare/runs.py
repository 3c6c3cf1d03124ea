"""One method's measurements: calls to `fit`, watched for their time, their memory or their path."""

import math
import threading
import time
import tracemalloc
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.result import DIVERGED, MAX_STEPS, RUNNING, Result
from gradfit.data.other_rows import mean_squared_errors
from gradfit.data.synthetic_data import Synthetic
from gradfit.errors import ConvergenceWarning, DivergenceError, RankWarning
from gradfit.fitting import fit
from gradfit.linalg import as_columns
from gradfit.model import Model
from gradfit.model.evidence import Evidence
from gradfit.options import DIRECT, Options
from gradfit.solve.driver import WATCHER, Watcher
from gradfit.studies.compare.results import Ending, Form, Timing, Trace, Trial, expected_risks, known_rate
from gradfit.studies.sweep import sweep
from gradfit.support.checks import read_only

_TRACE_POINTS = 32  # evenly spaced, and as many again geometrically, so that either kind of axis is filled
_NO_TRACE = Trace(*np.empty((len(Trace._fields), 0)))
_FIRST_RATE, _RATE_GRID = 2.0**-5, 2.0 ** np.arange(-7, 8)  # the grid moves and narrows, so that it compiles once
_MOST_WIDENINGS = 12
_TINY_TOL = 1e-300  # never met; with 0, the loop might not work out the error
_POLL_SECONDS = 0.002  # between looks at JAX's memory; any shorter would slow the fit


class Placed(NamedTuple):
    X: Any
    y: Any
    weights: Any
    device: str  # its name


class TimedRun(NamedTuple):
    model: Any  # or an outside solver's θ. None if it diverged, failed or was cut off.
    seconds: float
    clock: dict[int, float]  # the seconds at some steps, from step 0 on; empty if it ended in one call
    is_cut_off: bool

    @property
    def has_diverged(self) -> bool:
        return self.model is None and not self.is_cut_off


class Yardstick(NamedTuple):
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
        if "loss" in checkpoint.arguments:
            return math.nan
        return float((mean_squared_errors(theta, data) / 2 + checkpoint.penalty.cost(theta)).sum())


@dataclass
class Contestant:
    name: str
    options: dict[str, Any]
    repeats: int
    time_limit: float | None
    compile_seconds: float = math.nan
    memory: int = 0
    precondition: str | None = None
    learning_rate: float | None = None
    trials: list[Trial] = field(default_factory=list)

    def time(self, data: Placed, seed: int | None) -> list[TimedRun]:
        """The warm runs. One that diverges or is cut off is not repeated."""
        first = None if self.trials else self.run(data, seed, self.time_limit)
        runs: list[TimedRun] = []
        for _ in range(self.repeats):
            runs.append(self.run(data, seed, self.time_limit))
            if runs[-1].model is None:
                break
        if first and not runs[-1].has_diverged:
            self.compile_seconds = _compile_seconds(first, min(runs, key=lambda run: run.seconds))
            # Memory doesn't grow with the steps, so a run that is too long needn't take any.
            self.memory = peak_bytes(lambda: self.run(data, seed, 0 if runs[-1].is_cut_off else self.time_limit))
        return runs

    def run(self, data: Placed, seed: int | None, time_limit: float | None) -> TimedRun:
        stopwatch = _Stopwatch(time_limit)
        model = watched_fit(data, self._seeded(seed), stopwatch)
        return TimedRun(model, stopwatch.elapsed(), stopwatch.clock, stopwatch.has_cut_off)

    def tune(self, data: Placed, seed: int | None) -> None:
        """Give a method that is a function of the rate the best rate that sweeps can find."""
        options = {**self._seeded(seed), "history": False, "tol": self.options["tol"] or _TINY_TOL}

        def best(rates: np.ndarray) -> int:
            race = _Race(self.time_limit)
            watched_fit(data, options, race, partial(sweep, learning_rates=rates))
            return race.winner

        centre = _FIRST_RATE
        for _ in range(_MOST_WIDENINGS):
            place = best(rates := centre * _RATE_GRID)
            centre = rates[place]
            if 0 < place < len(rates) - 1:
                break
        rates = centre * _RATE_GRID ** (2 / (len(_RATE_GRID) - 1))  # from one neighbour to the other
        self.options["learning_rate"] = float(rates[best(rates)])

    def form(self, data: Placed, run: TimedRun) -> Form:
        if self.options.get("method") in DIRECT:
            return "direct"
        model = self._model(data, run)
        return "compressed" if model and model.is_compressed else "all rows"

    def record(self, data: Placed, seed: int | None, runs: list[TimedRun], yardstick: Yardstick) -> None:
        last, model = runs[-1], self._model(data, runs[-1])
        if last.has_diverged:
            runs, path = [], _NO_TRACE
        else:
            typical = last if last.is_cut_off else sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
            path = trace(data, self._seeded(seed), typical, yardstick)
        risks = expected_risks(model, yardstick.population, path.steps)
        self.learning_rate = model.learning_rate if model else None
        self.precondition = model.precondition if model else self.options.get("precondition")
        trial = Trial(
            seed=seed,
            form=self.form(data, last._replace(model=model)),
            seconds=[run.seconds for run in runs],
            steps=0 if last.has_diverged else int(path.steps[-1]),
            error=math.nan if last.has_diverged else float(path.error[-1]),
            status=last.model.status if last.model else "time_limit" if last.is_cut_off else "diverged",
            tol=float(Options.of(self.options).tolerance()),
            known_rate=known_rate(model) if model else math.nan,
            trace=path,
            expected_risk=risks if np.isfinite(risks).any() else None,
        )
        self.trials.append(trial)

    def timing(self) -> Timing:
        return Timing(self.name, self.compile_seconds, self.memory, self.trials, self.precondition, self.learning_rate)

    def _seeded(self, seed: int | None) -> dict[str, Any]:
        return self.options if seed is None else {**self.options, "seed": seed}

    def _model(self, data: Placed, run: TimedRun) -> Model | None:
        """Where the run left none, one of no steps tells the form and the curvature as well."""
        return run.model or watched_fit(data, {**self.options, "max_steps": 0}, None)


@dataclass
class OutsideSolver(Contestant):
    """Its options hold the function as `solver`, and `tol`. It can't be cut off."""

    failure: str | None = None

    def run(self, data: Placed, seed: int | None, time_limit: float | None) -> TimedRun:
        X, y, began = read_only(data.X), read_only(data.y), time.perf_counter()
        try:
            theta = np.array(self.options["solver"](X, y), np.float64)
        except Exception as error:
            self.failure, theta = repr(error), None
        return TimedRun(theta, time.perf_counter() - began, {}, False)

    def form(self, data: Placed, run: TimedRun) -> Form:
        return "outside"

    def record(self, data: Placed, seed: int | None, runs: list[TimedRun], yardstick: Yardstick) -> None:
        theta, exact, tol = runs[-1].model, yardstick.best.theta, self.options["tol"]
        if theta is not None and not (theta.size == exact.size and np.isfinite(theta).all()):
            self.failure = f"it must return {exact.size:,} finite values, the intercept first; got shape {theta.shape}"
        trial = Trial(seed, "outside", [], 0, math.nan, "failed", tol, math.nan, _NO_TRACE)
        if not self.failure:
            times, found = [run.seconds for run in runs], yardstick.measure(theta.reshape(exact.shape), math.nan)
            end = Trace(np.zeros(1, int), *np.array([[np.median(times), *found]]).T)
            status: Ending = "converged" if found[0] <= tol else "inexact"
            trial = trial._replace(seconds=times, error=found[0], status=status, trace=end)
        self.trials.append(trial)

    def timing(self) -> Timing:
        return replace(super().timing(), failure=self.failure)


def _compile_seconds(first: TimedRun, warm: TimedRun) -> float:
    if first.is_cut_off and warm.clock:  # they did the same work only as far as step 0
        return max(first.clock[0] - warm.clock[0], 0)
    return max(first.seconds - warm.seconds, 0)


def trace(data: Placed, options: Mapping[str, Any], run: TimedRun, yardstick: Yardstick) -> Trace:
    """Pausing to measure would slow a timed run, so its steps are taken again, and their times read off its clock."""
    recorder = _Recorder(max(run.clock, default=0), run.is_cut_off, yardstick)
    if run.clock:
        watched_fit(data, options, recorder)
    points = recorder.points
    if run.model is not None:  # refinement may have gone on from the loop's last point
        points[run.model.steps] = yardstick.measure(run.model.theta, run.model.cost)
    steps = np.array(list(points))
    seconds = np.interp(steps[:-1], list(run.clock), list(run.clock.values())) if run.clock else np.empty(0)
    error, cost, excess_risk = np.transpose(list(points.values()))
    return Trace(steps, np.append(seconds, run.seconds), error, cost, excess_risk)


def watched_fit(data: Placed, options: Mapping[str, Any], watcher: Watcher | None, run: Any = fit) -> Model | None:
    """None if it diverged, or the watcher cut it off."""
    token = WATCHER.set(watcher)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.simplefilter("ignore", RankWarning)
            return run(data.X, data.y, **{"weights": data.weights, **options})
    except (DivergenceError, _CutOffError):
        return None
    finally:
        WATCHER.reset(token)


class _CutOffError(Exception):
    """Ends the whole fit. If only its loop ended, the default would go on to try another route."""


class _Stopwatch:
    pauses: Sequence[int] = (0,)  # which parts the preparation from the steps

    def __init__(self, time_limit: float | None) -> None:
        self.time_limit, self.has_cut_off = math.inf if time_limit is None else time_limit, False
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


class _Race(_Stopwatch):
    """Ends a sweep once one of its rates has converged, since no other can then take fewer steps."""

    winner = 0

    def see(self, result: Result) -> None:
        status, steps, error = map(np.ravel, (result.status.code, result.steps, result.error))
        error = np.where((status == DIVERGED) | np.isnan(error), np.inf, error)
        is_done = ~np.isin(status, (RUNNING, MAX_STEPS, DIVERGED))
        off_centre = abs(np.arange(len(error)) - len(error) // 2) * np.isfinite(error).any()
        self.winner = np.lexsort((off_centre, error, np.where(is_done, steps, np.inf)))[0]
        if steps.max() > 0 and (is_done.any() or self.elapsed() > self.time_limit):
            raise _CutOffError


class _Recorder:
    def __init__(self, steps: int, is_cut_off: bool, yardstick: Yardstick) -> None:
        spaced = np.append(np.linspace(0, steps, _TRACE_POINTS), np.geomspace(1, max(steps, 1), _TRACE_POINTS))
        self.pauses: Sequence[int] = np.unique(spaced.round().astype(int)).tolist()
        self.last_step, self.yardstick = steps if is_cut_off else math.inf, yardstick
        self.points: dict[int, tuple[float, float, float]] = {}

    def see(self, result: Result) -> None:
        step = int(result.steps)
        if step == 0:
            self.points = {}
        if any(max(self.points, default=-1) < pause <= step for pause in self.pauses):  # a stride may pass a pause
            self.points[step] = self.yardstick.measure(np.asarray(result.theta), float(result.cost))
        if step >= self.last_step:
            raise _CutOffError


def peak_bytes(call: Callable[[], Any]) -> int:
    """NumPy's peak, which tracemalloc sees, plus that of JAX's live arrays, sampled. XLA's scratch is not seen."""

    def live() -> int:
        return sum(array.nbytes for array in jax.live_arrays())

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            samples.append(live())

    samples, done, was_tracing = [live()], threading.Event(), tracemalloc.is_tracing()
    watcher = threading.Thread(target=watch)
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    watcher.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] - before + max(samples) - samples[0]
    finally:
        done.set()
        watcher.join()
        if not was_tracing:
            tracemalloc.stop()
