"""Methods side by side on one data set."""

import threading
import time
import tracemalloc
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.checks import check_count
from gradfit.errors import ConvergenceWarning, DivergenceError, RankWarning
from gradfit.fitting import fit
from gradfit.model import Model
from gradfit.text import aligned, number

METHODS = ("auto", "gd", "momentum", "cg", "normal", "qr")
_DESCRIBE_THE_PROBLEM = ("weights", "l2", "loss", "intercept", "target", "features", "missing", "device")


class Timing(NamedTuple):
    method: str
    seconds: float  # of the fastest warm call to `fit`
    compile_seconds: float  # what the first call took beyond that
    steps: int
    error: float  # ‖θ − θ*‖ / ‖θ*‖, where θ* is the default fit
    memory: int  # peak bytes beyond the data
    status: str


@dataclass(frozen=True, repr=False)
class Comparison(Sequence[Timing]):
    """A `Timing` for each method, by position or by name."""

    rows: int
    features: int
    timings: list[Timing]

    def __len__(self) -> int:
        return len(self.timings)

    def __getitem__(self, key: Any) -> Any:
        return {timing.method: timing for timing in self}[key] if isinstance(key, str) else self.timings[key]

    def __repr__(self) -> str:
        header = [f"{self.rows:,} × {self.features:,}", "seconds", "compile", "steps", "error", "memory (MB)", "status"]
        rows = [
            [name, number(seconds, 3), number(first, 2), f"{steps:,}", number(error, 2), f"{memory / 1e6:,.1f}", status]
            for name, seconds, first, steps, error, memory, status in self
        ]
        return aligned([header, *rows])

    def to_dict(self) -> dict[str, Any]:
        timings = [{name: None if value != value else value for name, value in t._asdict().items()} for t in self]
        return {"rows": self.rows, "features": self.features, "methods": timings}


def compare(
    X: Any,
    y: Any = None,
    methods: Sequence[Any] | Mapping[str, Any] = METHODS,
    *,
    tol: float = 1e-8,
    repeats: int = 3,
    **options: Any,
) -> Comparison:
    """Time each method through `fit` until its relative error in θ is within `tol`.

    A method is a name, an optax transformation or a dictionary of options; a mapping gives them labels.

    >>> [timing.status for timing in compare([1, 2, 4], [3, 5, 8], ["gd", "qr"], repeats=1)]
    ['converged', 'converged']
    """
    check_count("repeats", repeats, 1)
    if not isinstance(methods, Mapping):
        listed = [methods] if isinstance(methods, str) else methods
        methods = {_label(method, index): method for index, method in enumerate(listed)}
    timings, thetas = [], []
    for name, method in methods.items():
        own = method if isinstance(method, Mapping) else {"method": method}
        call = partial(_quiet_fit, X, y, **{"tol": tol, "progress": False, **options, **own})
        first, model = _timed(call)
        if model is None:
            timings.append(Timing(name, np.nan, np.nan, 0, np.nan, 0, "diverged"))
        else:
            seconds = min(_timed(call)[0] for _ in range(repeats))
            timings.append(Timing(name, seconds, max(first - seconds, 0), model.steps, 0, _peak(call), model.status))
        thetas.append(np.nan if model is None else model.theta)
    # Last, so that it compiles nothing on a method's behalf.
    best = fit(X, y, **{name: options[name] for name in _DESCRIBE_THE_PROBLEM if name in options})
    errors = [float(np.linalg.norm(theta - best.theta) / (np.linalg.norm(best.theta) or 1)) for theta in thetas]
    return Comparison(best.rows, len(best.coef), [t._replace(error=e) for t, e in zip(timings, errors, strict=True)])


def _label(method: Any, index: int) -> str:
    if isinstance(method, Mapping):
        return ", ".join(f"{name}={value}" for name, value in method.items())
    return method if isinstance(method, str) else f"method {index + 1}"


def _quiet_fit(X: Any, y: Any, **options: Any) -> Model | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", RankWarning)
        try:
            return fit(X, y, **options)
        except DivergenceError:
            return None


def _timed(call: Callable[[], Model | None]) -> tuple[float, Model | None]:
    began = time.perf_counter()
    model = call()
    return time.perf_counter() - began, model


def _peak(call: Callable[[], Any]) -> int:
    """NumPy's peak, which tracemalloc sees, plus that of JAX's live arrays, sampled. XLA's scratch is not seen."""

    def live() -> int:
        return sum(array.nbytes for array in jax.live_arrays())

    def watch() -> None:
        while not done.wait(0.002):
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
