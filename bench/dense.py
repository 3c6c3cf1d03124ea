"""The default fit on dense arrays, at every shape."""

import tracemalloc
from functools import partial

import jax
from matplotlib.figure import Figure

import gradfit
from bench import peers, workloads
from bench.report import DOCS, ratio, seconds, shown
from bench.timing import error, floor, race

HEADLINE = [(20_000_000, 1), (5_000_000, 10), (1_000_000, 100), (100_000, 1_000), (40_000, 5_000)]
BETWEEN = [(10_000_000, 3), (2_000_000, 30), (300_000, 300), (60_000, 2_200)]
KINDS = ["correlated", "ill-conditioned", "offset", "float32", "Fortran order"]
WIDE = [(120_000, 768, "independent"), (80_000, 1_536, "correlated"), (45_000, 3_072, "correlated")]
WIDE += [(45_000, 4_096, "independent")]
ACCURATE = 1e-8


def run(arguments):
    cases = [(*shape, "independent") for shape in sorted(HEADLINE + BETWEEN, reverse=True)]
    cases += [(*shape, kind) for shape in HEADLINE[1:4] for kind in KINDS]
    cases += WIDE
    summary, everyone, speedups = [], [], {}
    for rows, features, kind in cases:
        X, y = workloads.dense(rows, features, kind)
        exact, is_headline = workloads.exact_theta(X, y), (rows, features) in HEADLINE and kind == "independent"
        rivals = dict(peers.FAST)
        if is_headline and not arguments.quick:  # the slow ones would take minutes on the widest
            rivals |= peers.SLOW if features < 5_000 else {"LSQR": peers.lsqr, "optax loop": peers.optax_loop}
        elif features >= 1_000 and kind == "independent":
            rivals["LSQR"] = peers.lsqr
        jax.clear_caches()  # so that the first call compiles
        timed = race({"gradfit": partial(_fit, X, y)} | {name: partial(call, X, y) for name, call in rivals.items()})
        errors = {name: error(result, exact) for name, (_, _, result) in timed.items()}
        assert errors["gradfit"] < ACCURATE, errors
        ours, label = timed["gradfit"], f"{rows:,} × {features:,}"
        best = min(rivals, key=lambda name: (not errors[name] < ACCURATE, timed[name].seconds))
        cells = {name: seconds(timed[name].seconds) + _flaw(errors[name]) for name in timed}
        row = {
            "rows × features": label,
            "columns": kind,
            "gradfit": cells["gradfit"],
            "fastest peer": f"{best}, {cells[best]}",
        }
        row["speed-up"] = ratio(timed[best].seconds / ours.seconds)
        row |= {"over the floor": ratio(ours.seconds / floor(X)), "first call": seconds(ours.first)}
        summary.append(shown(row | {"error": f"{errors['gradfit']:.0e}", "extra memory": _extra_memory(X, y)}))
        if is_headline:
            everyone.append({"rows × features": label} | cells)
            speedups[label] = {name: timed[name].seconds for name in timed if errors[name] < ACCURATE}
    if arguments.write:
        _draw(speedups)
    return {"dense": summary, "peers": everyone}


def _fit(X, y):
    return gradfit.fit(X, y).theta


def _flaw(error):
    return "" if error < ACCURATE else f" (error {error:.0e})"


def _extra_memory(X, y):
    """NumPy's peak. The compiled loop holds only arrays the size of the factor, or of y."""
    tracemalloc.start()
    _fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / X.nbytes:.1%}"


def _draw(times):
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    names = dict.fromkeys(name for row in times.values() for name in row)
    for name, marker in zip(names, "os^vD<>PX*", strict=False):
        points = [(row[name], index) for index, row in enumerate(times.values()) if name in row]
        size = 10 if name == "gradfit" else 6
        axes.plot(*zip(*points, strict=True), marker, label=name, markersize=size, alpha=0.85)
    axes.set(xscale="log", xlabel="seconds to a relative error under 1e-8", ylim=(len(times) - 0.5, -0.5))
    axes.set_yticks(range(len(times)), list(times))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(DOCS / "images/speed.png", dpi=130)
