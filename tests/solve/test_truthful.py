"""On hard columns, `model.error` is never far too low, and a right answer is never "stalled".

The true optimum comes from arithmetic of 150 digits. Its search may start at the fit, but ends only where the
conditions for an optimum hold. `GRADFIT_CASES` sets the number of cases of each kind.
"""

import os
import warnings
from collections import Counter
from decimal import Decimal, localcontext

import numpy as np
import pytest

import gradfit

CASES = int(os.environ.get("GRADFIT_CASES", "8"))
ONCE_WRONG = (9, 46, 140, 257, 269, 273)
TINY = Decimal("1e-70")
precise = np.vectorize(lambda value: Decimal(float(value)), otypes=[object])


def hard_data(seed):
    rng, shape = np.random.default_rng(seed), ("plain", "duplicated", "wide", "indicators")[seed % 4]
    m, n = (6, 8) if shape == "wide" else (int(rng.integers(20, 50)), int(rng.integers(5, 9)))
    rotation = np.linalg.qr(rng.normal(size=(n, n)))[0]
    X = rng.normal(size=(m, n)) * np.geomspace(1, 10 ** -rng.uniform(0, 8), n) @ rotation
    if shape == "indicators":
        X[:, :3] = np.eye(4)[np.append(np.arange(4), rng.integers(0, 4, m - 4))][:, 1:]
    y = 1 + X @ (rng.normal(size=n) + 0.5) + 10 ** -rng.uniform(0, 6) * rng.standard_t(3, m)
    X *= 10 ** rng.uniform(-6, 9, n) if rng.random() < 0.6 else 1
    if shape == "duplicated":
        X[:, -1] = X[:, 0]
    return X, y, rng


def solved(matrix, vector):
    system = np.column_stack([matrix, vector])
    for j in range(len(system)):
        pivot = j + np.argmax(abs(system[j:, j]))
        system[[j, pivot]] = system[[pivot, j]]
        row = system[j] / system[j, j]
        system -= np.outer(system[:, j], row)
        system[j] = row
    return system[:, -1]


def least_squares_optimum(A, y, l1, l2, lower, tilt):
    """Each parameter is a positive part less a negative one, and Lawson and Hanson's method finds those."""
    gram, moment, p = A.T @ A / len(y), y @ A / len(y), A.shape[1]
    gram, moment = gram + np.diag(l2), moment + Decimal("1e-55") * tilt * np.sqrt(gram.diagonal())
    index = np.append(np.arange(p), np.flatnonzero(lower < 0))
    sign = np.where(np.arange(len(index)) < p, 1, -1)
    gram, moment = gram[np.ix_(index, index)] * np.outer(sign, sign), moment[index] * sign - l1[index]
    gram += np.diag(TINY * gram.diagonal())
    parts, is_free = precise(np.zeros(len(index))), np.zeros(len(index), bool)
    while (pull := np.where(is_free, 0, (moment - gram @ parts) / np.sqrt(gram.diagonal()))).max() > TINY**2 * 10**35:
        is_free[pull.argmax()] = True
        while True:
            aim = parts * 0
            aim[is_free] = solved(gram[np.ix_(is_free, is_free)], moment[is_free])
            if not (crossing := np.flatnonzero(is_free & (aim <= 0))).size:
                break
            shares = parts[crossing] / (parts[crossing] - aim[crossing])
            parts = parts + shares.min() * (aim - parts)
            is_free[crossing[shares.argmin()]] = False
        parts = aim
    return np.array([(sign * parts)[index == j].sum() for j in range(p)])


def independent(vectors, order):
    """The first of these that the earlier ones don't span."""
    chosen, basis = [], []
    for at in order:
        rest = vectors[at]
        for other in basis:
            rest = rest - other * (other @ rest)
        if rest @ rest > TINY * (vectors[at] @ vectors[at]):
            chosen, basis = [*chosen, at], [*basis, rest / (rest @ rest).sqrt()]
    return chosen


def quantile_optimum(A, y, q, near):
    """The simplex method, on independent columns. Also whether the optimum is the only one."""
    rows = independent(A / abs(A).max(axis=0), np.argsort(abs(near - y)))
    while True:
        theta = solved(A[rows], y[rows])
        residuals = A @ theta - y
        slopes = np.where(residuals > 0, 1 - q, -q)
        slopes[rows] = 0
        duals = solved(A[rows].T, -(slopes @ A))
        excess = np.maximum(duals - (1 - q), -q - duals)
        if excess.max() <= TINY:
            return theta, excess.max() < -1e-12
        leaving = excess.argmax()
        change = A @ solved(A[rows], precise(np.eye(len(rows))[leaving]) * (1 if duals[leaving] > 0 else -1))
        crossing = [i for i in range(len(y)) if i not in rows and residuals[i] * change[i] < 0]
        rows[leaving] = min(crossing, key=lambda i: -residuals[i] / change[i])


def huber_optimum(A, y, near, scale):
    """With the rows beyond the threshold fixed, θ is linear in σ. Also whether the optimum is the only one."""
    threshold, residuals = Decimal(float("1.35")), near - y
    for _ in range(30):
        sides = np.where(abs(residuals) > threshold * scale, np.sign(residuals), 0)
        inside, inner_y = A[sides == 0], y[sides == 0]
        if len(independent(inside.T, range(A.shape[1]))) < A.shape[1]:
            return None, False
        base, drift = solved(inside.T @ inside, inner_y @ inside), solved(inside.T @ inside, -threshold * (sides @ A))
        rest, room = inside @ base - inner_y, len(y) - threshold**2 * abs(sides).sum() - ((inside @ drift) ** 2).sum()
        scale = (rest @ rest / room).sqrt()
        residuals = A @ (base + scale * drift) - y
        if (sides == np.where(abs(residuals) > threshold * scale, np.sign(residuals), 0)).all():
            return base + scale * drift, True
    raise AssertionError("the fit is not near an optimum")


def true_error(theta, best, X, y_scale, l2=0.0):
    """As docs/method.md defines it."""
    difference, best, spread = (precise(theta) - best).astype(float), best.astype(float), (X.var(axis=0) + l2) ** 0.5
    size = max(np.linalg.norm(spread * best[1:]), np.finfo(float).eps ** 0.25 * y_scale)
    terms = size + abs(best[0]) + abs(X.mean(axis=0)) @ abs(best[1:])
    return max(np.linalg.norm(spread * difference[1:]) / size, abs(difference[0]) / terms)


def with_warnings(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(*arguments, **options), {warning.category for warning in caught}


def squared_cases(kind, X, y, rng):
    """Each is a model, its warnings, its true error and whether its optimum is the only one."""
    A, n, standardize = precise(np.c_[np.ones(len(y)), X]), X.shape[1], bool(rng.integers(2))
    spread = np.sqrt(((A - A.mean(axis=0)) ** 2).mean(axis=0)) if standardize else precise(np.arange(n + 1) > 0)
    l1 = l2 = 0 * spread
    lower, value = np.append(-1, np.full(n, -(kind != "bounds"))), 10 ** -rng.uniform(1, 8)
    if kind == "ridge path":
        found, warned = with_warnings(gradfit.path, X, y, "l2", [value, 1.0], standardize=standardize)
        model, l2 = with_warnings(found.__getitem__, 0)[0], Decimal(value) * spread**2
    else:
        options = {"bounds": {"bounds": (0, None)}, "lasso": {"l1": value, "standardize": standardize}}.get(kind, {})
        model, warned = with_warnings(gradfit.fit, X, y, **options)
        l1 = Decimal(value) * spread * (kind == "lasso")
    tilt = precise(rng.normal(size=n + 1))  # far too slight to move an optimum, unless it is one of many
    best, *tilted = (least_squares_optimum(A, precise(y), l1, l2, lower, sign * tilt) for sign in (0, 1, -1))
    if kind == "ridge path":
        assert true_error(found.theta[0], best, X, y.std(), l2[1:].astype(float)) < max(1e-10, 100 * model.error)
    if max(true_error(other, best, X, y.std()) for other in tilted) < 1e-14:
        return model, warned, true_error(model.theta, best, X, y.std(), l2[1:].astype(float)), True

    def cost(theta):
        return ((A @ theta - precise(y)) ** 2).mean() / 2 + l1 @ abs(theta)

    return model, warned, float(cost(precise(model.theta)) - cost(best)) / y.var(), False


def robust_cases(kind, X, y, rng):
    q = 0.5 if kind == "huber" else float(rng.choice([0.1, 0.5, 0.75]))
    model, warned = with_warnings(gradfit.fit, X, y, loss="huber" if kind == "huber" else gradfit.quantile(q))
    A, targets, q = precise(np.c_[np.ones(len(y)), X]), precise(y), Decimal(q)
    near, columns = A @ precise(model.theta), independent(A.T, range(A.shape[1]))
    if kind == "huber" and len(columns) < len(y) and model.scale > 1e-12:
        best, is_unique = huber_optimum(A[:, columns], targets, near, Decimal(model.scale))
    else:
        best, is_unique = quantile_optimum(A[:, columns], targets, q, near)
    if is_unique and len(columns) == A.shape[1]:
        return model, warned, true_error(model.theta, best, X, y.std()), True
    if best is None:
        return model, warned, 0.0, False
    if is_unique:  # but for collinear columns, which change no prediction
        return (
            model,
            warned,
            float(abs(near - A[:, columns] @ best).max() / (abs(A) @ abs(precise(model.theta))).max()),
            False,
        )
    ours, least = (np.maximum((1 - q) * r, -q * r).mean() for r in (near - targets, A[:, columns] @ best - targets))
    return model, warned, float((ours - least) / (abs(A) @ abs(precise(model.theta))).max()), False


@pytest.mark.parametrize("kind", ["plain", "lasso", "bounds", "ridge path", "huber", "quantile"])
def test_errors_and_statuses_are_true(kind):
    counts, faults = Counter(), []
    for seed in {*range(CASES), *ONCE_WRONG}:
        with localcontext(prec=150):
            cases = robust_cases if kind in ("huber", "quantile") else squared_cases
            model, warned, error, is_unique = cases(kind, *hard_data(seed))
        counts[model.status, "unique" if is_unique else "tied"] += 1
        found = {
            "the estimate is far too low": error > 100 * model.error,
            "a right answer is called wrong": not model.converged and is_unique and error < 1e-10,
            "a tie is called wrong": not model.converged and not is_unique and error < 1e-20,
            "the rank warning is untrue": model.converged and (gradfit.RankWarning in warned) == is_unique,
        }
        faults += [f"{seed}: {fault} ({error:.0e}, {model.error:.0e})" for fault, holds in found.items() if holds]
    print(kind, dict(counts), *faults, sep="\n")
    assert not faults
