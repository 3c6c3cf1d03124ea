"""The default on a few columns, from their moments to the result in one compiled call.

This is a way of compiling, with no mathematics of its own. On so few columns, the hundred NumPy calls of the usual
way take longer than the pass over thousands of rows.
"""

from typing import NamedTuple

import numpy as np

from gradfit.core import loop
from gradfit.core.arrays import Scalar
from gradfit.core.error import finalise, rounding_error
from gradfit.core.factor import Cholesky, Factor, by_cholesky
from gradfit.core.penalty import Penalty
from gradfit.core.preconditioner import Preconditioner, precondition
from gradfit.core.rank import whole_space
from gradfit.core.result import Result
from gradfit.core.task import Settings, Task
from gradfit.data.compressed import Compressed
from gradfit.data.compression import as_compressed
from gradfit.data.devices import cpu_device, on_device
from gradfit.data.moments import Moments, column_resolution
from gradfit.data.rows import Rows
from gradfit.options import Options
from gradfit.programs import compiled_small
from gradfit.solve.padding import brief_size


class _Given(NamedTuple):
    moments: Moments
    rows: float
    resolution: Scalar
    penalty: Penalty
    intercept: float
    settings: Settings


def solve_in_one_call(
    rows: Rows, moments: Moments, allowed_error: float, options: Options
) -> tuple[Compressed, Preconditioner, Result] | None:
    """For one target. None where the columns are constant or nearly collinear, which the usual way handles."""
    n, size = rows.features, brief_size(rows.features)
    given = _Given(
        moments=_with_more_columns(moments, size),
        rows=float(rows.used),
        resolution=max(column_resolution(rows).flat),
        penalty=options.penalty(n),
        intercept=float(options.intercept),
        settings=options.settings((size + 1, 1), np.float64, options.step_limit()),
    )
    with on_device(cpu_device()):
        cholesky, padded, result = _solve(given)
    if not cholesky.error <= allowed_error or padded.undetermined[0]:
        return None

    extra = size - n  # the columns of padding come first, so the rest of each matrix is a corner of it
    assert padded.root is not None
    preconditioner = padded._replace(
        mean=padded.mean[extra:],
        spread=padded.spread[extra:],
        root=padded.root[extra:, extra:],
        whitener=padded.whitener[extra:, extra:],
        undetermined=padded.undetermined[extra:],
    )
    triangle, inverse = (np.asarray(matrix)[extra:, extra:] for matrix in (cholesky.triangle, cholesky.inverse))
    compressed = as_compressed(rows, moments.origin, moments.offset, triangle, float(cholesky.rounding), inverse)
    return (
        compressed,
        preconditioner,
        result._replace(theta=np.concatenate([result.theta[:1], result.theta[1 + extra :]])),
    )


@compiled_small
def _solve(given: _Given) -> tuple[Cholesky, Preconditioner, Result]:
    origin, offset, products, squares = given.moments
    cholesky = by_cholesky(offset, products, squares, np.float64)
    factor = Factor(
        features=len(products),
        mean=origin + offset,
        triangle=cholesky.triangle,
        rows=given.rows,
        rounding=cholesky.rounding,
        resolution=given.resolution,
    )
    preconditioner = precondition(factor, given.penalty, given.intercept, find_subspace=whole_space)
    task = Task(factor.problem(given.penalty, given.intercept), preconditioner, given.settings)
    result = loop.run(Options().recipe(len(task.problem.y), parameters=len(products) + 1), task)
    result = finalise(result, rounding_error(result.theta, preconditioner), given.settings.tol)
    return cholesky, preconditioner._replace(optimum=None), result


def _with_more_columns(moments: Moments, size: int) -> Moments:
    """In front, columns of mean 0 and variance 1 that are unrelated to all others. Their slopes are exactly 0."""
    extra = size - len(moments.products)
    zeros, products = np.zeros(extra), np.eye(size, size + 1)
    products[extra:, extra:] = moments.products
    origin, offset = np.concatenate([zeros, moments.origin]), np.concatenate([zeros, moments.offset])
    return Moments(origin, offset, products, moments.squares)
