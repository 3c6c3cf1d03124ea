"""`verify`: derivatives against autodiff and finite differences, and what is wrong where they differ."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from gradfit.core.losses import LossFunction, LossName, as_loss
from gradfit.core.penalty import Penalty
from gradfit.data.given import Columns, DataLike, Given, Missing
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import Schema
from gradfit.data.tables import Reading, is_table
from gradfit.errors import MAX_DENSE_VALUES
from gradfit.linalg import EPS
from gradfit.options import Options
from gradfit.studies.verify.checks import Checker, ColumnSizes, default_points, in_range, scales
from gradfit.studies.verify.diagnosis import Examination, broadcast_diagnosis
from gradfit.studies.verify.functions import (
    ByHand,
    NotOneNumberError,
    ParameterLayout,
    ReferenceCost,
    UsersFunction,
    failure,
)
from gradfit.studies.verify.report import Report
from gradfit.support.checks import Precision, Seed, as_integer, check_number, checked_dtype, lists_its_options
from gradfit.support.jax_settings import own_settings


@lists_its_options
def verify(
    X: DataLike,
    y: ArrayLike | None = None,
    gradient: Callable[..., Any] | None = None,
    *,
    hessian: Callable[..., Any] | None = None,
    cost: Callable[..., Any] | None = None,
    params: Any = None,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    l2: float = 0.0,
    loss: LossName | LossFunction = "squared",
    points: Any = None,
    dtype: Precision | None = None,
    seed: Seed = 0,
    target: Columns | None = None,
    features: Columns | None = None,
    missing: Missing | None = None,
    categorical: Columns | None = None,
    exclude: Columns | None = None,
    na: Columns | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
) -> Report:
    """Check your derivatives against autodiff, and autodiff against ∇J·d ≈ (J(θ + h·d) − J(θ − h·d)) / 2h.

    With no function of yours, it checks the textbook's hand-derived gradient and Hessian.

    Args:
        X, y, intercept, weights, l2, loss, and the options for tables: as for `fit`.
        gradient, hessian: your functions of (theta, X, y), in NumPy or JAX. They get NumPy arrays, shaped as given.
        cost: your JAX function of (theta, X, y), in place of gradfit's cost.
        params: an example of theta as any pytree. Your functions then take and return that structure.
        points: the values of theta to check at. Left out, zero or `params`, and four random ones.
        dtype: of the arrays that your functions get. Left out, float32 if X is, and otherwise float64.
        seed: for the random points and directions.

    >>> import gradfit
    >>> verify([1, 2, 4], [3, 5, 8], lambda theta, x, y: 2 * jax.grad(gradfit.cost)(theta, x, y)).diagnosis
    'Your gradient is 2 times too large, as if the cost lacked its ½.'
    """
    with own_settings():
        check_number("l2", l2, lambda number: number >= 0, "a number, at least 0")
        options = Options.of({"intercept": intercept, "l2": l2, "loss": loss})
        source = Given(
            X,
            y,
            weights=weights,
            target=target,
            features=features,
            missing=missing,
            intercept=options.intercept,
            reading=Reading.of(locals()),
        )
        rows = _on_host(source.open(revisited=True), dtype)
        if cost is not None and (l2 or rows.weights is not None or not options.is_squared):
            raise ValueError("weights, l2 and loss belong to gradfit's cost; put them inside your own")
        data = _as_given(rows, X, y)
        layout = _layout(rows, params, points, options.intercept, has_own_cost=cost is not None)
        by_hand = None
        if cost is None:
            reweighted, penalty = rows.with_weights_in_range(), Penalty(float(l2))
            reference = ReferenceCost.of_ours(reweighted, as_loss(options.loss), penalty, layout)
            if gradient is None and hessian is None and options.is_squared:
                by_hand = ByHand(reweighted, penalty, layout)
        else:
            reference = _users_reference(cost, *data, layout)

        rng, columns = np.random.default_rng(as_integer(seed)), ColumnSizes.of(rows)
        checker = Checker(reference, layout.names, scales(columns, layout), len(rows), rng)
        chosen = default_points(columns, layout, rng) if points is None else layout.points(points)
        if cost is not None or points is not None:
            chosen = in_range(chosen, reference, may_move=points is None)
        chosen = chosen.astype(rows.y.dtype)
        examination = Examination(
            checker=checker,
            layout=layout,
            rows=rows,
            l2=float(l2),
            gradient=gradient and UsersFunction("gradient", gradient, *data, layout),
            hessian=hessian and UsersFunction("Hessian", hessian, *data, layout),
            by_hand=by_hand,
        )
        if cost is not None and _broadcasts(reference, layout):
            report = replace(examination, gradient=None, hessian=None).report(chosen)
            return replace(report, diagnosis=broadcast_diagnosis("cost", len(rows)))
        with np.errstate(all="ignore"):  # what is not finite is reported
            return examination.report(chosen)


def _on_host(rows: Any, dtype: Precision | None) -> Rows:
    """As NumPy arrays of one dtype. A sparse matrix stays so only if it is too large to be dense."""
    if not rows.used:
        raise ValueError("verify needs at least one row of positive weight")
    float_type = checked_dtype(dtype or (np.float32 if rows.precision > EPS else np.float64))
    stays_sparse = is_sparse(rows.X) and rows.values > MAX_DENSE_VALUES
    arrays = (rows.X, rows.y, rows.weights) if stays_sparse else rows.block(0, len(rows))
    X, y, weights = (None if values is None else values.astype(float_type, copy=False) for values in arrays)
    return Rows(X, y, weights, rows.schema)  # type: ignore[arg-type]


def _as_given(rows: Rows, X: Any, y: Any) -> tuple[Any, np.ndarray]:
    is_vector = rows.features == 1 and y is not None and not is_table(X) and np.ndim(X) == 1
    is_matrix = rows.y.shape[1] > 1 or (y is not None and np.ndim(y) == 2)
    return rows.X[:, 0] if is_vector else rows.X, np.asarray(rows.y if is_matrix else rows.y[:, 0])


def _layout(rows: Rows, params: Any, points: Any, intercept: bool, has_own_cost: bool) -> ParameterLayout:
    n, targets = rows.features, rows.y.shape[1]
    if params is None:
        layout = ParameterLayout.of_theta(rows.schema or Schema.unnamed(n, targets), intercept)
        if not has_own_cost or points is None or targets > 1 or np.shape(points)[-1:] == (len(layout.names),):
            return layout
        params = np.zeros(np.shape(points)[-1:])  # a cost with parameters of its own
    layout = ParameterLayout.of_params(params, n, targets, intercept)
    if not has_own_cost and not layout.slopes.size:
        wanted = f"an intercept and {n:,} slopes" if intercept else f"{n:,} slopes"
        raise ValueError(
            f"params holds {len(layout.names):,} values, but gradfit's cost takes {wanted} for each target"
        )
    return layout


def _users_reference(cost: Callable[..., Any], X: Any, y: np.ndarray, layout: ParameterLayout) -> ReferenceCost:
    if is_sparse(X):
        raise ValueError(
            f"a cost of your own needs a dense X, and this one would have over {MAX_DENSE_VALUES:,} values"
        )
    try:
        return ReferenceCost.of_users(cost, X, y, layout)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
        raise ValueError("cost must be a JAX function that can be traced: use jax.numpy in place of numpy") from None
    except NotOneNumberError:
        raise
    except Exception as error:
        raise failure("cost", error, layout, X, y) from error


def _broadcasts(reference: ReferenceCost, layout: ParameterLayout) -> bool:
    """Whether the user's cost makes an m × m array just because y has the shape (m, 1)."""
    X, y = reference.data
    square = f"{len(y)},{len(y)}]"
    if y.shape[1:] != (1,) or square not in reference.program(layout):
        return False
    try:
        return square not in replace(reference, data=(X, y[:, 0])).program(layout)
    except (TypeError, ValueError, IndexError):  # it needs the second axis, so it means what it does
        return False
