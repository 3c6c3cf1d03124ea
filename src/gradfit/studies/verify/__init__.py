"""`verify`: derivatives against autodiff and finite differences, and what is wrong where they differ."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from gradfit.core.losses import LossFunction, LossName, as_loss
from gradfit.core.penalty import Penalty
from gradfit.data.given import Columns, Given, Missing
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import Schema
from gradfit.data.tables import DecimalMark, Lines, Reading, is_table
from gradfit.errors import MAX_DENSE_VALUES
from gradfit.linalg import EPS, Array
from gradfit.options import Options
from gradfit.studies.verify.checks import Checker, ColumnSizes, Standard, default_points, in_range, scales
from gradfit.studies.verify.diagnosis import Examination, broadcast_diagnosis, has_a_column_for_y
from gradfit.studies.verify.differences import DifferencedCost
from gradfit.studies.verify.functions import (
    ByHand,
    FunctionError,
    ParameterLayout,
    ReferenceCost,
    UsersFunction,
    one_number,
    with_floats_as,
)
from gradfit.studies.verify.report import Curves, Report
from gradfit.support.checks import Precision, Seed, as_integer, check_number, checked_dtype, lists_its_options
from gradfit.support.jax_settings import own_settings

_FEW_PARAMETERS = 32  # past this, a cost that needs finite differences is checked along random directions
_MOST_LOCATED = 500  # up to here, a fault is then looked for entry by entry
_MORE_DIRECTIONS = 4


@lists_its_options
def verify(
    X: Any = None,
    y: Any = None,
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
    lines: Lines | None = None,
    decimal: DecimalMark | None = None,
) -> Report:
    """Check your derivatives against autodiff, and autodiff against ∇J·d ≈ (J(θ + h·d) − J(θ − h·d)) / 2h.

    With no function of yours, it checks the textbook's hand-derived gradient and Hessian.

    Args:
        X, y, intercept, weights, l2, loss, and the options for tables: as for `fit`. With a cost of your own, X
            and y may be anything, and reach your functions as they are. Any that you leave out is not passed.
        gradient, hessian: your functions of (theta, X, y), in NumPy or JAX. They get NumPy arrays, shaped as given.
        cost: your function of (theta, X, y), in place of gradfit's. Unless JAX can differentiate it, finite differences
            are the standard.
        params: an example of theta as any pytree. Your functions then take and return that structure.
        points: the values of theta to check at. Left out, zero or `params`, and four random ones.
        dtype: of the arrays that your functions get. Left out, float32 if X is, and otherwise float64.
        seed: for the random points and directions.

    >>> import gradfit
    >>> verify([1, 2, 4], [3, 5, 8], lambda theta, x, y: 2 * jax.grad(gradfit.cost)(theta, x, y)).diagnosis
    'Your gradient is 2 times too large, as if the cost lacked its ½.'
    """
    with own_settings(), np.errstate(all="ignore"):  # what is not finite is reported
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
        is_a_table = source.is_table and (target is not None or not isinstance(X, list | tuple))
        rows, columns = _as_a_regression(source, dtype, is_needed=cost is None or is_a_table)
        if cost is not None and (
            l2 or weights is not None or (rows and rows.weights is not None) or not options.is_squared
        ):
            raise ValueError("weights, l2 and loss belong to gradfit's cost; put them inside your own")
        data, float_type = (
            _data(rows, X, y, dtype, cost is not None),
            checked_dtype(rows.y.dtype if rows else dtype or float),
        )
        layout = _layout(rows, params, points, options.intercept, has_own_cost=cost is not None)
        rng, sizes = np.random.default_rng(as_integer(seed)), scales(columns, layout)
        chosen = default_points(columns, layout, rng) if points is None else layout.points(points)
        lengths = [leaf.shape[0] for leaf in jax.tree.leaves(data) if getattr(leaf, "shape", ())]

        def function(name: str, given: Any, layout: ParameterLayout) -> Any:
            return given and UsersFunction(name, given, data, layout, float_type)

        def examination(reference: Standard, layout: ParameterLayout, sizes: np.ndarray) -> Examination:
            checker = Checker(reference, layout.names, sizes, max([1, *lengths]), rng)
            functions = function("gradient", gradient, layout), function("Hessian", hessian, layout)
            return Examination(checker, layout, rows.weight if rows else checker.rows, float(l2), *functions)

        def differenced(layout: ParameterLayout, sizes: np.ndarray) -> DifferencedCost:
            functions = function("cost", cost, layout), function("gradient", gradient, layout)
            return DifferencedCost(functions[0].with_64_bits(), functions[1].with_64_bits(), sizes)

        reference: Any = None
        if cost is None:
            reweighted, penalty = rows.with_weights_in_range(), Penalty(float(l2))
            reference = ReferenceCost.of_ours(reweighted, as_loss(options.loss), penalty, layout)
            chosen = chosen if points is None else in_range(chosen, reference, may_move=False)
            has_none = gradient is None and hessian is None and options.is_squared
            by_hand = ByHand(reweighted, penalty, layout) if has_none else None
            return replace(examination(reference, layout, sizes), by_hand=by_hand).report(chosen.astype(float_type))

        with suppress(Exception):  # JAX may fail in any way on code that wasn't written for it
            reference = ReferenceCost.of_users(cost, data, layout)
        if reference is not None:
            chosen = in_range(chosen, reference, may_move=points is None).astype(float_type)
            exam = examination(reference, layout, sizes)
            if not _broadcasts(reference, layout):
                return exam.report(chosen)
            report = replace(exam, gradient=None, hessian=None).report(chosen)
            return replace(report, diagnosis=broadcast_diagnosis("cost", len(data[1])))

        try:
            one_number(function("cost", cost, layout).with_64_bits().call(chosen[0]))
        except FunctionError as error:
            return Report(str(error), layout.names, chosen, [], [], lambda: Curves(np.empty(0), {}, {}))
        if gradient is None:
            raise ValueError("JAX can't differentiate this cost, so give a gradient to hold against its differences")
        reference = differenced(layout, sizes)
        chosen = in_range(chosen, reference, may_move=points is None)
        exam = examination(reference := reference.with_precision_at(chosen), layout, sizes)
        if len(sizes) > _FEW_PARAMETERS:  # a few directions that reach every point
            basis = np.vstack([chosen[1:] - chosen[0], exam.checker.random_directions(_MORE_DIRECTIONS) / 4])
            narrow, ones = layout.along(basis, chosen[0]), np.ones(len(basis))
            narrowed = examination(replace(differenced(narrow, ones), eps=reference.eps), narrow, ones)
            report = narrowed.report(np.eye(len(chosen), len(basis), -1))
            if report.ok or len(sizes) > _MOST_LOCATED:
                return report
        return exam.report(chosen.astype(float_type))


def _as_a_regression(source: Given, dtype: Precision | None, is_needed: bool) -> tuple[Any, ColumnSizes | None]:
    """The rows and their sizes, which tell where to look. The data of a user's cost need not be any such thing."""
    try:
        if source.X is None:
            raise ValueError("verify needs X and y, or a cost of your own with its params")
        rows = _in_one_dtype(source.open(revisited=True), dtype)
        return rows, ColumnSizes.of(rows)
    except Exception:
        if is_needed:
            raise
        return None, None


def _in_one_dtype(rows: Any, dtype: Precision | None) -> Rows:
    """As arrays of one dtype. Those on a device stay there, and a sparse matrix too large to be dense stays so."""
    if not rows.used:
        raise ValueError("verify needs at least one row of positive weight")
    float_type = checked_dtype(dtype or (np.float32 if rows.precision > EPS else np.float64))
    stays = isinstance(rows.X, jax.Array) or (is_sparse(rows.X) and rows.values > MAX_DENSE_VALUES)
    arrays = (rows.X, rows.y, rows.weights) if stays else rows.block(0, len(rows))
    X, y, weights = (None if values is None else values.astype(float_type, copy=False) for values in arrays)
    return Rows(X, y, weights, rows.schema)  # type: ignore[arg-type]


def _data(rows: Rows | None, X: Any, y: Any, dtype: Precision | None, has_own_cost: bool) -> tuple[Any, ...]:
    """What the user's functions get after the parameters."""
    given = tuple(part for part in (X, y) if part is not None)
    if rows is None:
        return given if dtype is None else with_floats_as(given, dtype)
    if has_own_cost and isinstance(X, Array) and isinstance(y, Array) and len(rows) == len(y) and dtype is None:
        return (np.asarray(X), np.asarray(y)) if rows.on_host else (X, y)
    is_vector = rows.features == 1 and y is not None and not is_table(X) and np.ndim(X) == 1
    is_matrix = rows.y.shape[1] > 1 or (y is not None and np.ndim(y) == 2)
    return rows.X[:, 0] if is_vector else rows.X, rows.y if is_matrix else rows.y[:, 0]


def _layout(rows: Rows | None, params: Any, points: Any, intercept: bool, has_own_cost: bool) -> ParameterLayout:
    n, targets = (rows.features, rows.y.shape[1]) if rows else (0, 1)
    if params is None and rows:
        layout = ParameterLayout.of_theta(rows.schema or Schema.unnamed(n, targets), intercept)
        if not has_own_cost or points is None or targets > 1 or np.shape(points)[-1:] == (len(layout.names),):
            return layout
    if params is None:  # a cost with parameters of its own
        if points is None:
            raise ValueError("give params, an example of the parameters, since this data doesn't tell their shape")
        params = np.zeros(np.shape(points)[-1:])
    layout = ParameterLayout.of_params(params, n, targets, intercept)
    if not has_own_cost and not layout.slopes.size:
        wanted = f"an intercept and {n:,} slopes" if intercept else f"{n:,} slopes"
        raise ValueError(
            f"params holds {len(layout.names):,} values, but gradfit's cost takes {wanted} for each target"
        )
    return layout


def _broadcasts(reference: ReferenceCost, layout: ParameterLayout) -> bool:
    """Whether the user's cost makes an m × m array just because y has the shape (m, 1)."""
    if not has_a_column_for_y(reference.data):
        return False
    X, y = reference.data
    if (square := f"{len(y)},{len(y)}]") not in reference.program(layout):
        return False
    try:
        return square not in replace(reference, data=(X, y[:, 0])).program(layout)
    except (TypeError, ValueError, IndexError):  # it needs the second axis, so it means what it does
        return False
