"""The default fit on dense arrays, at every shape."""

import tracemalloc
from functools import partial

import jax

import gradfit
from bench import peers, workloads
from bench.report import ratio, seconds, shown
from bench.timing import error, floor, race

HEADLINE = [(20_000_000, 1), (5_000_000, 10), (1_000_000, 100), (100_000, 1_000), (40_000, 5_000)]
BETWEEN = [(10_000_000, 3), (2_000_000, 30), (300_000, 300), (60_000, 2_200)]
KINDS = ["correlated", "ill-conditioned", "offset", "float32", "Fortran order"]
WIDE = [(120_000, 768, "independent"), (80_000, 1_536, "correlated"), (45_000, 3_072, "correlated")]
WIDE += [(45_000, 4_096, "independent")]
IN_THE_MANUAL = [(*shape, "independent") for shape in HEADLINE[:3]]
IN_THE_MANUAL += [(5_000_000, 10, "offset"), (1_000_000, 100, "correlated"), (1_000_000, 100, "ill-conditioned"), *WIDE]
ACCURATE = 1e-8


def run(arguments):
    cases = list(IN_THE_MANUAL)
    if not arguments.quick:
        cases += [(*shape, "independent") for shape in HEADLINE + BETWEEN]
        cases += [(*shape, kind) for shape in HEADLINE[1:4] for kind in KINDS]
    summary, details = [], []
    for rows, features, kind in dict.fromkeys(cases):
        X, y = workloads.dense(rows, features, kind)
        exact, is_headline = workloads.exact_theta(X, y), (rows, features) in HEADLINE and kind == "independent"
        rivals = dict(peers.FAST)
        if is_headline and not arguments.quick:  # the slow ones would take minutes on the widest
            rivals |= peers.SLOW if features < 5_000 else {"LSQR": peers.lsqr, "optax loop": peers.optax_loop}
        elif features > 500 and kind == "independent":
            rivals["LSQR"] = peers.lsqr
        jax.clear_caches()  # so that the first call compiles
        timed = race({"gradfit": partial(_fit, X, y)} | {name: partial(call, X, y) for name, call in rivals.items()})
        errors = {name: error(result, exact) for name, (_, _, result) in timed.items()}
        assert errors["gradfit"] < ACCURATE, errors
        ours, case = timed["gradfit"], {"rows × features": f"{rows:,} × {features:,}", "columns": kind}
        best = min(rivals, key=lambda name: (not errors[name] < ACCURATE, timed[name].seconds))
        cells = {name: seconds(timed[name].seconds) + _flaw(errors[name]) for name in timed}
        row = case | {"gradfit": cells["gradfit"], "fastest peer": f"{best}, {cells[best]}"}
        shown(row := row | {"speed-up": ratio(timed[best].seconds / ours.seconds)})
        if (rows, features, kind) in IN_THE_MANUAL:
            summary.append(row)
        more = {"over the floor": ratio(ours.seconds / floor(X)), "first call": seconds(ours.first)}
        details.append(case | more | {"error": f"{errors['gradfit']:.0e}", "extra memory": _extra_memory(X, y)} | cells)
    return {"dense": summary, "dense, with every peer": details}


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
