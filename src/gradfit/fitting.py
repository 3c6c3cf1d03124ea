"""`fit`: solve a job, and turn statuses into errors and warnings."""

import warnings
from typing import Any

from gradfit.core.options import Options
from gradfit.errors import ConvergenceWarning, DivergenceError, RankWarning
from gradfit.job import Job, opened
from gradfit.model import Model
from gradfit.solve.solution import Solution, solve


def fit(X: Any, y: Any = None, **options: Any) -> Model:
    """Minimise J(θ) = Σ wᵢ·loss(h(xᵢ) − yᵢ) / Σ wᵢ + (l2/2)·‖θ₁…θₙ‖².

    With no options this returns the least-squares answer in float64, or warns that it could not.

    X is an array or a sparse matrix (with y), a data frame or one or more files, an iterable of (X, y) chunks,
    or the result of `compress`. The options, which docs/api.md describes:

    - the problem: `intercept`, `weights`, `l2`, `loss`
    - the descent: `method`, `learning_rate`, `momentum`, `precondition`, `batch_size`, `theta0`, `seed`
    - its end and its record: `stop`, `tol`, `max_steps`, `history`, `progress`
    - tables: `target`, `features`, `missing`
    - where: `device`, `dtype`, `distributed`

    >>> fit([1, 2, 3], [3, 5, 7]).theta
    array([1., 2.])
    """
    with opened(X, y, options) as job:
        solution = solve(job.data, job.options, job.dtype, job.progress)
        if solution.status == "diverged":
            raise _divergence(solution, job.options)
        model = job.model(solution)
    warn_of_rank(solution, model)
    if model.status == "stalled" or (model.status == "max_steps" and job.options.tol != 0):
        warnings.warn(_shortfall(model, job), ConvergenceWarning, stacklevel=2)
    return model


def warn_of_rank(solution: Solution, model: Model) -> None:
    found = solution.whitening or solution.survey
    assert found is not None
    (columns,) = found.undetermined[1:].nonzero()
    if len(columns):
        names = model.names
        listed = ", ".join(f"X[:, {c}] ({names[c]})" if model.schema is None else repr(names[c]) for c in columns[:20])
        listed += f" and {len(columns) - 20:,} more" * (len(columns) > 20)
        cause = "more than the rows can determine" if model.rows <= len(names) else "constant or collinear"
        remedy = "the slopes of least norm were returned" if solution.is_least_norm else "their slopes are not unique"
        warnings.warn(f"these columns are {cause}, so {remedy}: {listed}", RankWarning, stacklevel=3)


def _divergence(solution: Solution, options: Options) -> DivergenceError:
    if not solution.steps:
        return DivergenceError("the cost is not finite at the start; rescale y, or check theta0 and the loss")
    method = options.method if options.method in ("momentum", "nesterov") else "full-batch gradient descent"
    return DivergenceError(
        f"the cost blew up by step {solution.steps:,}. The largest stable learning rate for {method} here is "
        f"{solution.stable_rate:.4g}{', and small batches need far less' * options.is_batched}; "
        "lower learning_rate, or leave it out",
        solution.stable_rate,
    )


def _shortfall(model: Model, job: Job) -> str:
    tol = job.options.tolerance(job.dtype)
    found = f"the estimated relative error in theta is {model.error:.1e}, against tol={tol:.1e}"
    if model.status == "max_steps":
        return f"not converged after {model.steps:,} steps: {found}; raise max_steps, or leave the method to 'auto'"
    remedy = "raise tol, drop nearly collinear columns or add a penalty with l2"
    if not job.options.is_automatic:
        remedy = "leave the method to 'auto', which can use doubled precision, or raise tol"
    return f"not converged, and more steps would not help: {found}; {remedy}"
