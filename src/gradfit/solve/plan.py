"""The choice of route. It is a pure function of the data's shape and the options, and holds its thresholds."""

import math
from typing import Literal, NamedTuple

import numpy as np

from gradfit.core.factor import CORRECTABLE_ERROR, uncorrected_error
from gradfit.core.losses import as_loss
from gradfit.core.stopping import default_tol
from gradfit.limits import MAX_FALLBACK_COLUMNS
from gradfit.options import Options
from gradfit.penalties import is_given

FREE_FACTOR_COLUMNS = 64  # up to here a factor costs little more than the pass that checks the rows
FLOAT32_COLUMNS = 200  # from here float32 products save more than the passes that correct them cost
FLOAT32_ROWS_PER_COLUMN = 10  # with fewer rows, the factorization outweighs the products
FLOAT32_PRODUCTS_ERROR = 0.3  # the estimate of float32's error is pessimistic, and the passes stop if they don't gain
NORMAL_EQUATION_ERROR = 0.1  # past this Cholesky has broken down, and "normal" turns to QR
WIDE_COLUMNS = 500  # below this a factor always costs less than conjugate gradients
COLUMNS_PER_STEP = 80  # a dense factor of n columns costs about n / 80 matrix-free steps
SPARSE_FACTOR_WORK = 2e9  # rows × columns², below which a sparse matrix is compressed like a dense one
SPARSE_STEP_WORK = 100  # of a factor's operations, that take as long as a sparse step does for each entry
WORKING_SET_COLUMNS = 256  # with fewer, a working set would soon hold them all
FACTORED_LASSO_COLUMNS = 1_000  # up to here one factor of tall rows costs less than a working set's several passes
NEWTON_COLUMNS = 1_000  # past this, forming the Hessian in each pass costs more than the passes that it saves
PROBE_STEPS = (50, 10_000)  # the least that is worth starting, and the most unless max_steps is higher


class Shape(NamedTuple):
    kind: Literal["dense", "sparse", "device", "compressed"]  # "dense" is an array in host memory
    rows: int  # of positive weight
    features: int
    nonzeros: int = 0  # of a sparse matrix


class Plan(NamedTuple):
    route: Literal["rows alone", "matrix-free", "float32 cholesky", "cholesky", "qr", "compressed"]
    allowed_error: float = 0.0  # in theta, from a Cholesky factor
    probe_steps: int = 0  # that the matrix-free route may spend on finding the curvature
    has_fallback: bool = True  # whether a factor can follow the matrix-free route
    refines: bool = False  # whether steps on the rows may follow the loop


def plans(shape: Shape, options: Options) -> list[Plan]:
    """The routes worth trying, the cheapest first."""
    refines = is_refined(options)
    if shape.kind == "compressed":
        return [Plan("compressed", refines=refines)]

    m, n = shape.rows, shape.features
    factor_rows = n if options.has_ridge else min(m, n)
    can_factor = factor_rows * n <= MAX_FALLBACK_COLUMNS**2
    found = [Plan("rows alone")] if suits_the_rows_alone(n, options) else []
    if steps := _probe_steps(shape, options, can_factor):
        found.append(Plan("matrix-free", probe_steps=steps, has_fallback=can_factor))
        if not can_factor:
            return found
    # A data-centre GPU multiplies about as fast in float64 as in true float32.
    is_wide_and_tall = n >= FLOAT32_COLUMNS and m >= FLOAT32_ROWS_PER_COLUMN * n
    if refines and is_wide_and_tall and shape.kind != "device" and not options.has_kinks:
        found.append(Plan("float32 cholesky", allowed_error=FLOAT32_PRODUCTS_ERROR, refines=True))
    if m > n and options.method != "qr":
        found.append(Plan("cholesky", allowed_error(options), refines=refines))
    return [*found, Plan("qr", refines=refines)]


def suits_the_rows_alone(features: int, options: Options, is_stream: bool = False) -> bool:
    """Whether the steps and their end owe nothing to a factor, and one would cost more than a pass."""
    is_wide = features > (WIDE_COLUMNS if is_stream else FREE_FACTOR_COLUMNS)
    if not (is_wide and options.needs_rows and options.tol == 0 and options.stop == "error"):
        return False
    needs_curvature = options.chooses_rate or options.chooses_momentum or options.corrects_batches
    return not (needs_curvature or options.has_kinks) and options.chosen_precondition(has_factor=True) == "none"


def suits_a_working_set(shape: Shape, options: Options) -> bool:
    """Whether a fit with kinks should take only some of the columns at a time."""
    m, n = shape.rows, shape.features
    is_plain = options.is_automatic and options.compress and not (options.keeps_history or options.is_pinball)
    if not (options.has_kinks and is_plain and n > WORKING_SET_COLUMNS and shape.kind != "compressed"):
        return False
    if not is_given(options.l1):  # bounds alone leave most slopes free
        return m < n
    return shape.kind == "sparse" or not options.is_squared or n > FACTORED_LASSO_COLUMNS or m < 4 * n


def suits_passes(shape: Shape, options: Options) -> bool:
    """In memory, a loss of the user's goes to L-BFGS, which asks less of it. So do very many columns."""
    if not options.may_take_passes:
        return False
    if shape.kind == "compressed":
        return True
    is_narrow = shape.features <= NEWTON_COLUMNS and plans(shape, options)[0].route != "matrix-free"
    return is_narrow and as_loss(options.loss).is_convex


def may_have_no_scale(shape: Shape, options: Options) -> bool:
    """Whether the median's fit is worth trying, after a Huber fit that fell short."""
    is_unsteered = options.is_automatic and options.max_steps is None and options.stop == "error" and options.tol != 0
    return bool(
        is_unsteered and options.loss == "huber" and options.bounds is None and shape.features <= NEWTON_COLUMNS
    )


def suits_a_factor(shape: Shape, options: Options) -> bool:
    """For a path, whose many fits share it."""
    is_narrow = shape.features <= FACTORED_LASSO_COLUMNS or (shape.kind != "sparse" and not options.has_kinks)
    return is_narrow and not options.needs_rows


def is_refined(options: Options) -> bool:
    """A user who steers the descent gets just that descent."""
    return options.is_automatic and not options.needs_rows and options.stop == "error" and bool(options.tol != 0)


def expected_steps(condition: float) -> float:
    """Conjugate-gradient steps for the probe and the fit together, at this condition number of X."""
    shrinkage = max(condition - 1, 1e-3) / (condition + 1)  # of the error in each step; never quite 0
    return math.log(1e-15) / math.log(shrinkage)


def allowed_error(options: Options) -> float:
    if options.method == "normal":
        return NORMAL_EQUATION_ERROR
    if is_refined(options) or options.costs_on_rows:  # the factor only preconditions
        return CORRECTABLE_ERROR
    return final_error(options)


def final_error(options: Options) -> float:
    """That a factor may cause where no steps on the rows follow."""
    allowed = uncorrected_error(options.float_type)
    if options.has_kinks and options.float_type is np.float64:  # the error is then judged on the slopes that can move
        return float(options.tol or default_tol(np.float64)) / 2
    return min(allowed, float(options.tol) / 10) if options.tol else allowed


def _probe_steps(shape: Shape, options: Options, can_factor: bool) -> int:
    """As many as a factor would cost; 0 if the matrix-free route shouldn't be tried."""
    m, n = shape.rows, shape.features
    if options.is_direct or options.precondition == "whiten" or options.has_kinks:
        return 0
    if options.is_pinball and options.is_automatic:  # its method needs a factor
        return 0
    least, most = PROBE_STEPS[0], max(PROBE_STEPS[1], int(options.max_steps or 0))
    if not can_factor:
        return most
    if shape.kind == "sparse":
        work = m * n * min(m, n)
        steps = work // (SPARSE_STEP_WORK * (shape.nonzeros + m))
        return min(max(steps, least), most) if work > SPARSE_FACTOR_WORK else 0
    if n < WIDE_COLUMNS or m <= n:
        return 0
    if options.method == "cg":
        return most
    if not (options.is_automatic and options.is_squared):
        return 0
    # Independent columns have the best condition that one can hope for (Marchenko and Pastur, 1967).
    best_condition = (1 + math.sqrt(n / m)) / (1 - math.sqrt(n / m))
    budget = n / COLUMNS_PER_STEP * (1 + 4 * n / m)  # the second term is for the factorization and its inverse
    return math.ceil(budget) if expected_steps(best_condition) < budget else 0
