"""The one place that chooses a route: what the loop runs on, and what preconditions it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.cost import Problem
from gradfit.core.factor import compressed_problem
from gradfit.core.options import DIRECT, Options
from gradfit.core.preconditioning import Geometry
from gradfit.data.compressed import Compressed
from gradfit.data.compression import FINAL_LOSS, by_gram, by_qr, compress_rows
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.sources import Data, compressed_parts, merged
from gradfit.limits import MAX_FALLBACK_COLUMNS
from gradfit.solve.matrix_free import Survey, expected_steps, survey
from gradfit.solve.operators import HostProducts, problem_of_rows
from gradfit.solve.whitening import Whitening, whiten

_CORRECTABLE_LOSS = 1e-3  # a factor this good gains three digits with each pass over the rows
_SINGLE_COLUMNS = 200  # from here float32 products save more than the passes that correct them cost
_WIDE_COLUMNS = 500
_COLUMNS_PER_STEP = 80  # a factor of n columns costs about n / 80 matrix-free steps
_SPARSE_FACTOR_WORK = 2e9  # rows × columns², below which a sparse matrix is compressed like a dense one


class Route(NamedTuple):
    """Either `compressed` and `whitening` are set, or `survey` is."""

    problem: Problem
    geometry: Geometry
    compressed: Compressed | None = None
    whitening: Whitening | None = None
    survey: Survey | None = None
    host: HostProducts | None = None  # keeps the problem's X alive


def routes(data: Data, options: Options, dtype: Any, progress: bool | None) -> Iterator[Route]:
    """Routes worth trying, the cheapest first. Each is built only if the one before it fell short."""
    if not isinstance(data, Rows):
        yield _factored(merged(compressed_parts(data, progress)), options, dtype)
        return
    if not data.used:
        raise ValueError("every weight is zero" if len(data) else "there are no rows to fit")
    if is_sparse(data.X) and (options.is_batched or not data.on_host):
        raise ValueError(
            "a sparse matrix is fitted on the CPU with all its rows at each step; leave out batch_size and device"
        )

    can_factor = min(len(data), data.features) * data.features <= MAX_FALLBACK_COLUMNS**2
    can_factor &= not options.l2 or data.features <= MAX_FALLBACK_COLUMNS
    budget = _matrix_free_steps(data, options, can_factor)
    if budget:
        problem, host = _on_rows(data, options, dtype, in_place=True)
        give_up = can_factor and options.is_automatic
        found = survey(data, problem, float(options.l2), options.intercept, budget, give_up)
        if found and not (found.is_singular and can_factor and not is_sparse(data.X)):
            yield Route(problem, found.geometry, survey=found, host=host)
        elif not can_factor:
            raise ValueError(
                f"the columns are too nearly collinear to fit without a factor, and {data.features:,} are too many "
                "for one; add a penalty with l2, or raise max_steps"
            )
        if not can_factor:
            return
    for compressed in _factors(data, options, dtype):
        route = _factored(compressed, options, dtype)
        if options.needs_rows:
            problem, host = _on_rows(data, options, dtype, in_place=is_sparse(data.X))
            route = route._replace(problem=problem, host=host)
        yield route


def _matrix_free_steps(rows: Rows, options: Options, can_factor: bool) -> float:
    """How many steps the matrix-free route may spend finding its way; 0 if it shouldn't be tried."""
    m, n = rows.used, rows.features
    unlimited = max(options.default_steps(m, is_compressed=False), options.max_steps or 0)
    if options.method in DIRECT or options.precondition == "whiten" or options.is_batched:
        return 0
    if not can_factor:
        return unlimited
    if is_sparse(rows.X):
        work = m * n * min(m, n)
        return min(max(work / (100 * (rows.X.nnz + m)), 50), unlimited) if work > _SPARSE_FACTOR_WORK else 0
    if n < _WIDE_COLUMNS or m <= n or not (options.method == "cg" or (options.is_automatic and options.is_squared)):
        return 0
    if options.method == "cg":
        return unlimited
    best_condition = (1 + math.sqrt(n / m)) / (1 - math.sqrt(n / m))  # that of independent columns
    budget = n / _COLUMNS_PER_STEP * (1 + 4 * n / m)
    return budget if expected_steps(best_condition) < budget else 0


def _factors(rows: Rows, options: Options, dtype: Any) -> Iterator[Compressed]:
    if options.method == "qr":
        yield by_qr(rows)
    elif options.method == "normal":
        yield compress_rows(rows, allowed_loss=0.1)
    elif options.needs_rows:  # the factor only preconditions
        yield compress_rows(rows, _CORRECTABLE_LOSS)
    elif not is_refined(options):
        yield compress_rows(rows, min(FINAL_LOSS, float(options.tol or 1) / 10) if dtype == np.float64 else 1e-7)
    else:
        is_large = rows.features >= _SINGLE_COLUMNS and len(rows) >= 10 * rows.features
        for precision in (np.float32, np.float64) if is_large else (np.float64,):
            compressed = by_gram(rows, _CORRECTABLE_LOSS * (300 if precision is np.float32 else 1), precision)
            if compressed is not None:
                yield compressed
        yield by_qr(rows)


def is_refined(options: Options) -> bool:
    """Whether steps on the rows may follow the loop. A user who steers the descent gets just that descent."""
    return options.is_automatic and options.is_squared and options.stop == "error" and options.tol != 0


def _factored(compressed: Compressed, options: Options, dtype: Any) -> Route:
    if not compressed.rows:
        raise ValueError("there are no rows of positive weight to fit")
    l2, intercept = float(options.l2), options.intercept
    whitening = whiten(compressed, l2, intercept)
    problem = compressed_problem(compressed.mean, compressed.factor, compressed.features, l2, intercept)
    problem, geometry = _cast(problem, dtype), _cast(whitening.geometry, dtype)
    return Route(problem, geometry, compressed, whitening)


def _on_rows(rows: Rows, options: Options, dtype: Any, in_place: bool) -> tuple[Problem, HostProducts | None]:
    host = HostProducts(rows) if in_place and rows.on_host else None
    return problem_of_rows(rows, float(options.l2), options.intercept, dtype, host), host


def _cast(arrays: Any, dtype: Any) -> Any:
    return arrays._make(None if values is None else np.asarray(values, dtype) for values in arrays)
