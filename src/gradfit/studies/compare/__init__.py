"""Methods side by side, on the same problem, data and machine."""

import os
import platform
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias, Unpack

import jax
import numpy as np
from numpy.typing import ArrayLike

from gradfit.core.methods import Optimizer
from gradfit.data.devices import cpu_devices, default_device, find_device
from gradfit.data.given import DataLike
from gradfit.data.rows import as_numbers
from gradfit.data.synthetic_data import Synthetic
from gradfit.data.tables import READING_OPTIONS
from gradfit.fitting import fit
from gradfit.options import DEFAULTS, DIRECT, MethodName, Options
from gradfit.studies import FitOptions
from gradfit.studies.compare.results import Comparison, Setup
from gradfit.studies.compare.runs import Contestant, OutsideSolver, Placed, TimedRun, Yardstick
from gradfit.support.checks import check_choice, check_count, check_names, check_number, listed_seeds, without_a_copy
from gradfit.support.jax_settings import own_settings

Candidate: TypeAlias = MethodName | Optimizer | FitOptions

_DEFAULT_METHODS: tuple[MethodName, ...] = ("auto", "gd", "momentum", "cg", "normal", "qr")
_DEFAULT_TOL = 1e-8  # looser than `fit`'s, since methods without doubled precision must reach it too
_DESCRIBE_THE_PROBLEM = (
    "l1",
    "l2",
    "bounds",
    "standardize",
    "loss",
    "intercept",
    "target",
    "features",
    "missing",
    *READING_OPTIONS,
    "device",
)
_MEMORY_SHARE = 0.8  # the rest is left for the fits and the system
_PACKAGES = ("gradfit", "jax", "jaxlib", "optax", "numpy", "scipy")


def compare(
    X: DataLike,
    y: ArrayLike | None = None,
    methods: MethodName | Sequence[Candidate] | Mapping[str, Candidate] = _DEFAULT_METHODS,
    *,
    solvers: Mapping[str, Callable[[Any, Any], ArrayLike]] | None = None,
    repeats: int = 3,
    seeds: int | Iterable[int] | None = None,
    both_forms: bool = False,
    time_limit: float | None = 60.0,
    **options: Unpack[FitOptions],
) -> Comparison:
    """Time each method through `fit` until its relative error ‖θ − θ*‖ / ‖θ*‖ is within `tol`.

    Args:
        X, y: as for `fit`. Synthetic rows are made before the timing, if they fit in memory.
        methods: each is a `method` of `fit`, or a dictionary of options. A mapping gives them labels. A function of
            the rate that is given none is first tuned by sweeps, outside the timing.
        solvers: outside code, by label. Each takes X and y, and returns θ with the intercept first.
        repeats: how many warm calls to time, for each seed.
        seeds: a count or the seeds themselves. Each is `fit`'s seed, and draws new rows if X is synthetic.
        both_forms: whether to time each method that runs on compressed rows again, with `compress=False`.
        time_limit: the seconds after which a call takes no more steps, or None.
        options: those of `fit`, for every method. Here `tol` is 1e-8 by default, and `precondition` is "none" for
            every method but "auto".

    >>> [(timing.label, timing.status) for timing in compare([1, 2, 4], [3, 5, 8], ["gd", "qr"], repeats=1)]
    [('gd (compressed)', 'converged'), ('qr', 'converged')]
    """
    check_names(options, ["methods", "solvers", "repeats", "seeds", "both_forms", "time_limit", *DEFAULTS])
    check_count("repeats", repeats, 1)
    check_choice("both_forms", both_forms, (True, False))
    check_number("time_limit", time_limit, lambda seconds: seconds > 0, "a positive number of seconds")
    shared: dict[str, Any] = {"tol": _DEFAULT_TOL, "progress": False, **options}
    weights, device = shared.pop("weights", None), find_device(shared.get("device"))
    problem = {name: value for name, value in shared.items() if name in _DESCRIBE_THE_PROBLEM}
    methods = _suitable(Options.of(problem)) if methods is _DEFAULT_METHODS else methods
    repeats, time_limit = int(repeats), None if time_limit is None else float(time_limit)
    contestants = [
        Contestant(name, _options_of(method, shared), repeats, time_limit) for name, method in _named(methods).items()
    ]
    tol = float(Options.of({"tol": shared["tol"], "dtype": shared.get("dtype")}).tolerance())
    if not isinstance(solvers := solvers or {}, Mapping) or not all(map(callable, solvers.values())):
        raise ValueError("solvers must be a dictionary from a label to a function of X and y")
    contestants += [OutsideSolver(name, {"solver": each, "tol": tol}, repeats, None) for name, each in solvers.items()]
    if not contestants or len({each.name for each in contestants}) < len(contestants):
        raise ValueError("methods must hold one or more methods, and no solver may have the label of one")
    if seeds is not None and any("seed" in contestant.options for contestant in contestants):
        raise ValueError("seeds sets the seed of each fit, so leave out seed")
    all_seeds: Sequence[int | None] = [None] if seeds is None else listed_seeds(seeds)
    if both_forms and not shared.get("compress", True):
        raise ValueError("both_forms times the compressed form too, so leave out compress")

    population, conditions = X if isinstance(X, Synthetic) else None, []
    for index, seed in enumerate(all_seeds):
        drawn = X if population is None or seed is None else population.draw(population.rows, seed=seed)
        data = place(drawn, y, weights, device)
        if solvers and data.y is None:
            raise ValueError("solvers take X and y, so give both, or synthetic data that fits in memory")
        timed = _time_each(contestants, data, seed, adds_other_form=both_forms and index == 0)
        # After the timing, so that it compiles nothing on a method's behalf.
        best = fit(data.X, data.y, weights=data.weights, **problem)
        for contestant, runs in timed:
            contestant.record(data, seed, runs, Yardstick(best, population))
        contestants = [contestant for contestant, _ in timed]
        conditions.append(best.condition or float("nan"))
        shape, device_name, is_streamed = (best.rows, len(best.coef)), data.device, isinstance(data.X, Synthetic)
        del data, timed, runs, best  # models refer to their rows, which must go before the next are made

    source = "synthetic rows, made during each fit" if is_streamed else "synthetic rows"
    setup = Setup(
        data="" if population is None else f"{source}; condition {population.condition:g}; noise {population.noise:g}",
        tol=tol,
        seeds=len(all_seeds),
        repeats=repeats,
        time_limit=time_limit,
    )
    timings = [contestant.timing() for contestant in contestants]
    return Comparison(*shape, timings, device_name, statistics.median(conditions), setup, describe_machine())


def _suitable(problem: Options) -> tuple[MethodName, ...]:
    if problem.is_pinball:
        return ("auto",)
    if problem.has_kinks:
        return ("auto", "gd", "nesterov")
    return _DEFAULT_METHODS if problem.is_squared else ("auto", "gd", "momentum", "lbfgs")


def _time_each(
    contestants: list[Contestant], data: Placed, seed: int | None, adds_other_form: bool
) -> list[tuple[Contestant, list[TimedRun]]]:
    """Only a run shows whether a method compresses, so its other form joins here."""
    timed = []
    for each in contestants:
        if _needs_a_rate(each.options):
            each.tune(data, seed)
        runs = each.time(data, seed)
        timed.append((each, runs))
        if adds_other_form and each.form(data, runs[-1]) == "compressed":
            same_limit = Options.of(each.options).step_limit()  # the default is lower on all the rows
            other = Contestant(
                each.name, {**each.options, "compress": False, "max_steps": same_limit}, each.repeats, each.time_limit
            )
            timed.append((other, other.time(data, seed)))
    return timed


def _named(methods: MethodName | Sequence[Candidate] | Mapping[str, Candidate]) -> Mapping[str, Candidate]:
    if isinstance(methods, Mapping):
        return methods
    listed = [methods] if isinstance(methods, str) or callable(methods) else methods
    return {_name(method, index): method for index, method in enumerate(listed)}


def _name(method: Any, index: int) -> str:
    if isinstance(method, Mapping):
        return ", ".join(f"{name}={value}" for name, value in method.items())
    if getattr(method, "__name__", "").isidentifier():
        return f"{method.__name__}(rate)"
    return method if isinstance(method, str) else f"method {index + 1}"


def _needs_a_rate(options: Mapping[str, Any]) -> bool:
    return callable(options.get("method")) and options.get("learning_rate") is None


def _options_of(method: Candidate, shared: dict[str, Any]) -> dict[str, Any]:
    """Checked now, so that a slip in the last method doesn't wait for the timing of all the others."""
    own: dict[str, Any] = dict(method) if isinstance(method, Mapping) else {"method": method}
    check_names(own, DEFAULTS)
    if own.get("method") in DIRECT:  # it takes no steps, in either form
        shared = {name: value for name, value in shared.items() if name != "compress"}
    options = shared | own
    if options.get("precondition") is None and options.get("method") not in (None, "auto", *DIRECT):
        options["precondition"] = "none"  # which is all that an optax transformation would get
    Options.of(options | {"learning_rate": 1.0} if _needs_a_rate(options) else options)
    return options


@own_settings()
def place(X: Any, y: Any, weights: Any, device: Any) -> Placed:
    """Put the data where the fits will read it, so that the times are the methods' and not the data's.

    Synthetic rows are made now if they fit in memory, and otherwise stay a stream.
    """
    X = without_a_copy(X)
    if device is None and isinstance(X, jax.Array | Synthetic):
        device = default_device() if isinstance(X, Synthetic) else next(iter(X.devices()))
    elif device not in (None, *cpu_devices()) and isinstance(X, np.ndarray | jax.Array) and y is not None:
        arrays = as_numbers("X", X), as_numbers("y", y), None if weights is None else as_numbers("weights", weights)
        X, y, weights = jax.block_until_ready(jax.device_put(arrays, device))
    if isinstance(X, Synthetic) and y is None and fits_in_memory(X, device):
        X, y = X.arrays() if device in cpu_devices() else jax.block_until_ready(X.device_arrays(device))
    return Placed(X, y, weights, "cpu" if device is None else device.device_kind)


def size_in_bytes(data: Synthetic) -> int:
    return 8 * data.rows * (data.features + 1)


def fits_in_memory(data: Synthetic, device: Any) -> bool:
    memory = host_memory()
    if device not in cpu_devices():
        memory = (device.memory_stats() or {}).get("bytes_limit", memory)
    return memory is None or size_in_bytes(data) <= _MEMORY_SHARE * memory


def describe_machine() -> dict[str, Any]:
    """What a timing was made on. Nothing here names the host or the user."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # as when it is run from its source
            versions[package] = metadata.version(package)
    return {
        "processor": _processor(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory": host_memory(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def host_memory() -> int | None:
    """In bytes, where the system tells."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None


def _processor() -> str:
    with suppress(OSError):  # on Linux, `platform` knows only the architecture
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text("utf-8"), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()
