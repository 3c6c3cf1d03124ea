"""The known rates of convergence on a quadratic: the factor ρ by which each step shrinks the error, in the end."""

import math

import numpy as np

from gradfit.model import Model


def known_rate(model: Model) -> float:
    """For the curvature and the constants of this fit. NaN where none is known."""
    method, alpha, beta = model.method.split()[-1], model.learning_rate, model.momentum or 0.0
    if method not in ("gd", "momentum", "nesterov", "cg") or model.curvature is None:
        return math.nan
    if model.batch_size or "averaged" in model.method or "proximal" in model.method:
        return math.nan
    if method == "cg":  # Chebyshev's bound, which few or clustered eigenvalues beat
        root = math.sqrt(model.curvature[1] / model.curvature[0])
        return (root - 1) / (root + 1)
    if alpha is None:  # a schedule
        return math.nan
    return max(_along(alpha * eigenvalue, beta, looks_ahead=method == "nesterov") for eigenvalue in model.curvature)


def steps_to(tol: float, rate: float) -> float:
    """The k at which ρᵏ = tol. NaN if there is none."""
    return math.log(tol) / math.log(rate) if 0 < rate < 1 and tol > 0 else math.nan


def _along(step: float, beta: float, looks_ahead: bool) -> float:
    """Along an eigenvector, where `step` is αλ, the error obeys eₖ₊₁ = a·eₖ − b·eₖ₋₁. Plain descent has β = 0."""
    a, b = ((1 + beta) * (1 - step), beta * (1 - step)) if looks_ahead else (1 + beta - step, beta)
    return float(abs(np.roots([1, -a, b])).max())
