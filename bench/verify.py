"""`verify` beside `jax.test_util.check_grads` and `scipy.optimize.check_grad`: what each finds, and how fast."""

from collections import Counter
from functools import partial

import jax
import jax.test_util
import numpy as np
import scipy.optimize

import gradfit
from bench import general_gradients, gradients, workloads
from bench.report import ratio, seconds, shown
from bench.timing import race

SCIPY_TOLERANCE = 1e-4  # of the gradient's norm; check_grad returns a difference, and leaves the verdict to its caller


def run(arguments):
    general = _general_counts(14 if arguments.quick else 100)
    return {"verify": _counts(20 if arguments.quick else 320), "verify general": general, "verify speed": _speeds()}


def _general_counts(cases):
    counts = {cost: Counter(dict.fromkeys(("right gradients", "false alarms"), 0)) for cost in ("JAX", "NumPy")}
    for seed in range(cases):
        case, count = general_gradients.case(seed), counts["NumPy" if seed % 2 else "JAX"]
        right, wrong = case.verify(False), case.verify(True)
        if not right.ok or (wrong.ok and case.can_show):
            shown({"case": case.label, "diagnosis": right.diagnosis})
        count.update(
            {"right gradients": 1, "false alarms": int(not right.ok), "mistakes": 1, "caught": int(not wrong.ok)}
        )
        count["missed, below float32's rounding"] += wrong.ok and not case.can_show
    return [{"cost in": cost, **count} for cost, count in counts.items()]


def _counts(cases):
    counts = {tool: Counter() for tool in ("**gradfit**", "`check_grads`", "`check_grad`")}
    for seed in range(2000, 2000 + cases):
        case = gradients.case(seed)
        mistakes = np.random.default_rng(seed).choice(case.mistakes, 2, replace=False)
        for mistake in (None, *mistakes):
            report = gradfit.verify(case.X, case.y, case.gradient(mistake), seed=seed, **case.options)
            verdicts = (report.ok, *_peers(case, case.gradient(mistake), np.float64(report.points[1])))
            kind = "right" if mistake is None else "shown" if gradients.can_show(case, mistake, report) else "hidden"
            is_named = mistake is not None and gradients.MISTAKES[mistake] in report.diagnosis
            if ((kind == "right") != report.ok and kind != "hidden") or (kind == "shown" and not is_named):
                shown({"case": case.label, "mistake": mistake, "diagnosis": report.diagnosis})
            for count, passes in zip(counts.values(), verdicts, strict=True):
                count.update({kind: 1, f"{kind} failed": int(not passes)})
            counts["**gradfit**"]["named"] += kind == "shown" and is_named
    return [
        {
            "": tool,
            f"false alarms, of {count['right']}": count["right failed"],
            f"mistakes caught, of {count['shown']}": count["shown failed"],
            "named": count["named"],
            f"caught of {count['hidden']} near the rounding": count["hidden failed"],
        }
        for tool, count in counts.items()
    ]


def _peers(case, gradient, point):
    """Whether each passes the gradient at one random point. Both get the cost in float64, which is their best case."""
    data, cost = (np.float64(case.X), np.float64(case.y)), case.cost

    def value(theta):
        with jax.enable_x64(True):
            return np.float64(cost(np.float64(theta), *data))

    def slopes(theta):
        return np.float64(gradient(np.asarray(theta, case.X.dtype), case.X, case.y))

    found = slopes(point)
    tolerance = None if case.precision is np.float64 else 2e-3  # JAX's own for float32
    try:
        with jax.enable_x64(True):
            jvp = lambda primals, tangents: (value(primals[0]), found @ tangents[0])  # noqa: E731
            jax.test_util.check_jvp(value, jvp, (point,), atol=tolerance, rtol=tolerance)
        jax_passes = bool(np.isfinite(found).all())
    except AssertionError:
        jax_passes = False
    return jax_passes, scipy.optimize.check_grad(value, slopes, point) <= SCIPY_TOLERANCE * np.linalg.norm(found)


def _gradient(theta, X, y):
    residual = theta[0] + X @ theta[1:] - y
    return np.append(residual.mean(), residual @ X / len(y))


def _verify(X, y):
    assert gradfit.verify(X, y, _gradient).ok


def _check_grads(X, y, order):
    with jax.enable_x64(True):
        jax.test_util.check_grads(lambda theta: gradfit.cost(theta, X, y), (np.ones(X.shape[1] + 1),), order=order)


def _speeds():
    table = []
    for rows, features in [(250, 4), (400_000, 25), (200, 100_000)]:
        X, y = workloads.dense(rows, features)
        with jax.enable_x64(True):
            placed = jax.device_put((X, y))
        peers = {f"`check_grads`, order {order}": partial(_check_grads, *placed, order) for order in (1, 2)}
        timed = race({"warm": partial(_verify, X, y), **peers})
        row = {"rows × features": f"{rows:,} × {features:,}", "first": seconds(timed["warm"].first)}
        row["warm"] = seconds(ours := timed["warm"].seconds)
        table.append(
            shown(
                row | {name: f"{seconds(timed[name].seconds)} ({ratio(timed[name].seconds / ours)})" for name in peers}
            )
        )
    return table
