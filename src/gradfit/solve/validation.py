"""The validation rows, as a problem in the columns of the fit."""

import math
from typing import TypeAlias

from gradfit.core.penalty import Ridge
from gradfit.data.compressed import Compressed
from gradfit.data.compression import compress_chunk
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import Schema
from gradfit.options import Options
from gradfit.solve.on_rows import problem_of_rows
from gradfit.solve.prepare import Prepared

Validation: TypeAlias = Rows | Compressed | None


def with_validation(prepared: Prepared, data: Validation, schema: Schema | None, options: Options) -> Prepared:
    if data is None:
        return prepared
    data = _in_columns(data, schema)
    shape = (data.features, data.y.shape[1] if isinstance(data, Rows) else len(data.mean) - data.features)
    wanted = (len(prepared.preconditioner.mean), len(prepared.preconditioner.y_scale))
    if shape != wanted:
        raise ValueError(f"validation: X and y have {shape[0]} and {shape[1]} columns, not {wanted[0]} and {wanted[1]}")
    if not data.weight:
        raise ValueError("validation: there are no rows of positive weight")
    if isinstance(data, Rows):
        try:
            data.require_finite()
        except ValueError as error:
            raise ValueError(f"validation: {error}") from None
        if not (options.is_squared and _shrinks(data)):
            rows = data.with_weights_in_range()
            problem = problem_of_rows(rows, Ridge(), options.intercept, options.float_type)
            return prepared._replace(validation=problem)
        data = compress_chunk(data)
    return prepared._replace(validation=data.as_factor().problem(Ridge(), options.intercept))


def _shrinks(rows: Rows) -> bool:
    return rows.features**2 < (rows.X.nnz if is_sparse(rows.X) else math.prod(rows.X.shape))


def _in_columns(data: Rows | Compressed, schema: Schema | None) -> Rows | Compressed:
    """Plain arrays are matched by position."""
    if schema is None or data.schema is None:
        return data
    try:
        wider = schema | data.schema
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None
    for known, column in zip(schema.features, wider.features, strict=True):
        if unseen := set(column.levels) - set(known.levels):
            raise ValueError(f"validation: column {column.name!r} has the level {min(unseen)!r}, which the fit lacks")
    return data.recoded(schema)
