"""The validation rows, as a problem in the columns of the fit."""

import math
from typing import TypeAlias

from gradfit.core.penalty import Penalty
from gradfit.data.compressed import Compressed
from gradfit.data.compression import compress_chunk
from gradfit.data.other_rows import in_columns
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import Schema
from gradfit.options import Options
from gradfit.solve.on_rows import problem_of_rows
from gradfit.solve.prepare import Prepared

Validation: TypeAlias = Rows | Compressed | None


def with_validation(prepared: Prepared, data: Validation, schema: Schema | None, options: Options) -> Prepared:
    if data is None:
        return prepared
    try:
        data = in_columns(data, schema, len(prepared.preconditioner.mean), len(prepared.preconditioner.y_scale))
        if not data.weight:
            raise ValueError("there are no rows of positive weight")
        if isinstance(data, Rows):
            data.require_finite()
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None
    if isinstance(data, Rows):
        if not (options.is_squared and _shrinks(data)):
            rows = data.with_weights_in_range()
            problem = problem_of_rows(rows, Penalty(), options.intercept, options.float_type)
            return prepared._replace(validation=problem)
        data = compress_chunk(data)
    return prepared._replace(validation=data.as_factor().problem(Penalty(), options.intercept))


def _shrinks(rows: Rows) -> bool:
    return rows.features**2 < (rows.X.nnz if is_sparse(rows.X) else math.prod(rows.X.shape))
