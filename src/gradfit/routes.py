"""How a fit runs. It is all decided here, by pure functions of the options and of the data's kind and shape."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.curvature import at_a_resistant_fit, at_zero
from gradfit.core.losses import WITH_NO_SCALE, as_loss
from gradfit.core.methods import METHODS, Method, UsersOptax
from gradfit.core.stopping import default_tol
from gradfit.data.source import Shape
from gradfit.errors import MAX_BATCHED_ROWS, MAX_FALLBACK_COLUMNS
from gradfit.linalg.factor import CORRECTABLE_ERROR, uncorrected_error
from gradfit.linalg.preconditioner import PreconditionName
from gradfit.methods.batches import Averaged, Batches, Sampler, usual_batch
from gradfit.methods.interior import InteriorPoint
from gradfit.methods.proximal import PROXIMAL_METHODS
from gradfit.options import DIRECT, IN_BATCHES, Options
from gradfit.solve import COMPRESSED_STEPS, MOST_STEPS, FormName, Route
from gradfit.solve.arriving import as_rows_arrive
from gradfit.solve.matrix_free import expected_steps
from gradfit.solve.robust import in_passes, with_no_scale
from gradfit.solve.rough_factor import by_rough_factor
from gradfit.solve.running import in_the_loop
from gradfit.solve.working_set import by_working_set
from gradfit.spec import Spec, is_given

FREE_FACTOR_COLUMNS = 64  # up to here a factor costs little more than the pass that checks the rows
FLOAT32_COLUMNS = 200  # from here float32 products save more than the passes that correct them cost
FLOAT32_ROWS_PER_COLUMN = 10  # with fewer rows, the factorization outweighs the products
FLOAT32_PRODUCTS_ERROR = 0.3  # the estimate of float32's error is pessimistic, and the passes stop if they don't gain
BYTE_COLUMNS = {"dense": 600, "device": 2_048}  # from here 8-bit products save more than their steps cost
BYTE_ROWS_PER_COLUMN = 3  # with fewer, even independent columns have a direction that is too flat
NORMAL_EQUATION_ERROR = 0.1  # past this Cholesky has broken down, and "normal" turns to QR
WIDE_COLUMNS = 500  # below this a factor always costs less than conjugate gradients
COLUMNS_PER_STEP = 80  # a dense factor of n columns costs about n / 80 matrix-free steps, or half that in 8 bits
SPARSE_FACTOR_WORK = 2e9  # rows × columns², below which a sparse matrix is compressed like a dense one
SPARSE_STEP_WORK = 100  # of a factor's operations, that take as long as a sparse step does for each entry
WORKING_SET_COLUMNS = 256  # with fewer, a working set would soon hold them all
FACTORED_LASSO_COLUMNS = 1_000  # up to here one factor of tall rows costs less than a working set's several passes
NEWTON_COLUMNS = 1_000  # past this, forming the Hessian in each pass costs more than the passes that it saves
PROBE_STEPS = (50, 10_000)  # the least that is worth starting, and the most unless max_steps is higher
ROW_STEPS = 10_000  # the limit, if none is given, where each step reads every row


def routes(shape: Shape, options: Options) -> list[Route]:
    """Those worth trying, the cheapest first."""
    wishes = _Wishes(options, on_a_gpu=shape.kind == "device")
    if shape.kind == "stream":
        return [_arrival_route(shape, wishes)]
    found = _loop_routes(shape, wishes)
    if _suits_a_working_set(shape, wishes):
        found = [found[-1]._replace(solver=by_working_set, inner=_on_a_factor(wishes), is_retry=False)]
    elif _suits_passes(shape, wishes, found[0]):
        found = [_passes_route(options.is_pinball)]
    elif _suits_bytes(shape, wishes):
        first_factor = int(found[0].form == "matrix-free")
        rough = found[first_factor]._replace(name="preconditioned cg", solver=by_rough_factor, form="bytes")
        found.insert(first_factor, rough._replace(precondition="whiten"))
    if wishes.may_have_no_scale and shape.features <= NEWTON_COLUMNS:
        median = routes(shape, replace(options, loss=WITH_NO_SCALE))
        found.append(found[-1]._replace(solver=with_no_scale, inner=tuple(median), is_retry=True))
    return found


class Access(NamedTuple):
    """How the data must be opened."""

    revisited: bool  # whether compressed rows won't do
    may_arrive: bool  # whether batches may run on a stream, as it is read
    may_reread: bool  # whether a few passes over a stream will do


def access(options: Options) -> Access:
    wishes = _Wishes(options)
    may_arrive = wishes.is_batched and not (wishes.corrects_batches or wishes.costs_on_rows)
    return Access(wishes.needs_rows, may_arrive, wishes.may_take_passes)


def refuse_one_pass(options: Options) -> None:
    """For batches on an iterator, before any of it is used up."""
    once = "an iterator can be read only once; pass arrays, a file or a list of chunks"
    if _Wishes(options).needs_all_rows_first:
        raise ValueError(f"precondition, standardize and stop='cost_change' need a pass before the steps, and {once}")
    if options.count == "epochs" and (options.max_steps or 0) > 1:
        raise ValueError(f"max_steps counts epochs, so this needs more than one pass over the rows, and {once}")
    if options.resume and options.resume.place.step != options.resume.steps:
        raise ValueError(f"that run stopped within a pass, so its rows must be read again from the start, and {once}")


def traced_route(rows: int, options: Options, on_a_gpu: bool) -> Route:
    """For `descend`, which always makes a factor."""
    return _route(_Wishes(options, on_a_gpu), "qr", rows)


def measuring_route(route: Route, spec: Spec) -> Route:
    """To find the error of a θ from steps on the rows alone. These methods need no curvature."""
    method = METHODS["cg" if spec.is_squared else "lbfgs"]()
    return Route(route.name, in_the_loop, "qr", method, "none", on_rows=route.on_rows)


def shares_a_factor(shape: Shape, options: Options) -> bool:
    """Whether the many fits of a path do."""
    is_narrow = shape.features <= FACTORED_LASSO_COLUMNS or (shape.kind != "sparse" and not options.has_kinks)
    return is_narrow and not _Wishes(options).needs_rows


def final_error(options: Options) -> float:
    """That a factor may cause where no steps on the rows follow."""
    if options.has_kinks and options.float_type is np.float64:  # the error is then judged on the slopes that can move
        return float(options.tol or default_tol(np.float64)) / 2
    return min(uncorrected_error(options.float_type), float(options.tol or np.inf) / 10)


class _Wishes:
    """What the options ask for, in the terms that decide a route. No other file may ask."""

    def __init__(self, options: Options, on_a_gpu: bool = False) -> None:
        self.options, self.on_a_gpu = options, on_a_gpu
        has_rate, has_error_rule = options.learning_rate is not None, options.stop == "error" and bool(options.tol != 0)
        # Whether the points on the way matter, so that a single step to the answer won't do.
        self.wants_a_path = bool(options.average) or options.stop == "validation"
        self.is_direct = options.method in DIRECT
        self.is_batched = options.batch_size is not None or options.method in IN_BATCHES
        is_steered = has_rate or options.precondition is not None or self.is_batched or self.wants_a_path
        self.is_automatic = options.method == "auto" and not is_steered
        self.chooses_rate = isinstance(options.method, str) and not has_rate
        self.chooses_momentum = options.method in ("momentum", "nesterov") and options.momentum is None
        # SVRG, since at a rate of our own plain batches would never converge.
        self.corrects_batches = self.is_batched and (options.method == "svrg" or self.chooses_rate)
        self.costs_on_rows = not (options.is_squared and options.compress)
        self.needs_rows = self.is_batched or self.costs_on_rows
        wants_the_answer = self.is_automatic and has_error_rule
        self.is_refined = wants_the_answer and not self.needs_rows  # a user who steers gets just that descent
        is_plain = options.compress and not options.has_kinks and options.validation is None
        self.may_take_passes = wants_the_answer and is_plain and not options.is_squared
        is_unbounded = options.max_steps is None and options.bounds is None
        self.may_have_no_scale = wants_the_answer and is_unbounded and options.loss == "huber"
        is_preconditioned = self.precondition(has_factor=True) != "none"
        self.needs_all_rows_first = is_preconditioned or options.stop == "cost_change" or options.standardize
        needs_curvature = self.chooses_rate or self.chooses_momentum or self.corrects_batches or options.has_kinks
        has_no_rule = options.stop == "error" and not has_error_rule
        self.needs_no_factor = self.needs_rows and has_no_rule and not (needs_curvature or is_preconditioned)

    def precondition(self, has_factor: bool) -> PreconditionName:
        if self.options.precondition is not None:
            return self.options.precondition
        if not self.chooses_rate:
            return "none"  # so that the steps are the textbook's
        is_free = self.options.method == "auto" and not (self.options.has_kinks or self.wants_a_path)
        return "whiten" if is_free and has_factor else "scale"

    def method(self, has_factor: bool) -> str:
        options = self.options
        if options.method != "auto":
            return options.method if isinstance(options.method, str) else "optax"
        if self.is_batched:
            return "sgd"
        if not self.chooses_rate or self.wants_a_path:
            return "gd"
        if options.is_pinball and options.precondition is None and has_factor:
            return "interior point"
        if options.has_kinks:
            return "proximal newton"
        if not options.is_squared:
            return "lbfgs"
        return "gd" if self.precondition(has_factor) == "whiten" else "cg"


def _route(wishes: _Wishes, form: FormName, rows: int = 0, **more: Any) -> Route:
    """A run of the compiled loop."""
    options, has_factor, loss = wishes.options, form not in ("rows alone", "matrix-free"), as_loss(wishes.options.loss)
    name, precondition = wishes.method(has_factor), wishes.precondition(has_factor)
    kinds = METHODS | (PROXIMAL_METHODS if options.has_kinks else {}) | {"interior point": InteriorPoint}
    method = kinds.get(name, Method)() if isinstance(options.method, str) else UsersOptax(options.method)
    start = method.traits.start if wishes.chooses_rate else at_zero
    needs_good_start = not loss.is_quadratic if wishes.is_automatic else loss.estimates_scale and wishes.chooses_rate
    if needs_good_start and has_factor and not (options.has_kinks and loss.is_convex):
        start = at_a_resistant_fit

    batches, steps = None, COMPRESSED_STEPS if has_factor and not wishes.needs_rows else ROW_STEPS
    if wishes.is_batched:
        if rows > MAX_BATCHED_ROWS:
            raise ValueError(f"batches can be drawn from {MAX_BATCHED_ROWS:,} rows at most; pass these as chunks")
        # With SVRG the rows left over are already in the anchor's gradient, and a short batch could be unstable.
        size = options.batch_size and int(options.batch_size)
        sampler = Sampler(options.sampling, size, wishes.corrects_batches, wishes.on_a_gpu)
        is_singly = options.count == "batches" and options.stop != "error"  # those rules look at every step
        batches = Batches(sampler, options.count, wishes.corrects_batches, is_singly)
        steps = (10_000 if rows <= 1_000 else 1_000) * batches.epoch_length(max(rows, 1))
    return Route(
        name=_name(wishes, name, precondition),
        solver=in_the_loop,
        form=form,
        method=Averaged(method) if options.average else method,
        precondition=precondition,
        start=start,
        batches=batches,
        chooses_rate=wishes.chooses_rate,
        is_automatic=wishes.is_automatic,
        is_direct=wishes.is_direct,
        on_rows=wishes.costs_on_rows,
        pads_rows=options.compress,
        usual_steps=steps,
        refines=wishes.is_refined and has_factor,
        is_retry=wishes.is_refined,
    )._replace(**more)


def _name(wishes: _Wishes, method: str, precondition: PreconditionName) -> str:
    if method in ("interior point", "proximal newton"):
        return method
    if wishes.options.has_kinks:
        return f"proximal {method}"
    if wishes.corrects_batches:
        method = "svrg" if method in ("gd", "sgd", "svrg") else f"{method} svrg"
    if wishes.options.average:
        method = f"averaged {method}"
    prefixes = {"whiten": "whitened ", "scale": "scaled "} if wishes.options.method == "auto" else {}
    return prefixes.get(precondition, "") + method


def _loop_routes(shape: Shape, wishes: _Wishes) -> list[Route]:
    options, m, n = wishes.options, shape.rows, shape.features
    if shape.kind == "compressed":
        name = {"name": "qr" if shape.is_exact else "normal"} if wishes.is_direct else {}
        return [_route(wishes, "compressed", **name)]  # type: ignore[arg-type]

    found, can_factor = [], (n if options.has_ridge else min(m, n)) * n <= MAX_FALLBACK_COLUMNS**2
    if steps := _probe_steps(shape, wishes, can_factor):
        centre = "centre" if options.precondition is None and wishes.chooses_rate else None
        more = {"probe_steps": steps, "has_fallback": can_factor, "if_collinear": centre}
        found.append(_route(wishes, "matrix-free", shape.length, **more))
    if can_factor or not found:
        # A data-centre GPU multiplies about as fast in float64 as in true float32.
        is_wide_and_tall = n >= FLOAT32_COLUMNS and m >= FLOAT32_ROWS_PER_COLUMN * n
        if wishes.is_refined and is_wide_and_tall and shape.kind != "device" and not options.has_kinks:
            found.append(_route(wishes, "float32 cholesky", allowed_error=FLOAT32_PRODUCTS_ERROR))
        cholesky, qr = _on_a_factor(wishes, shape.length)
        found += [qr] if m <= n or options.method == "qr" else [cholesky, qr]
    if wishes.needs_no_factor and n > FREE_FACTOR_COLUMNS:
        found.insert(0, _route(wishes, "rows alone", shape.length, inner=tuple(found)))
    return found


def _on_a_factor(wishes: _Wishes, rows: int = 0) -> tuple[Route, ...]:
    """Cholesky's, or else QR's."""
    allowed = CORRECTABLE_ERROR if wishes.is_refined or wishes.costs_on_rows else final_error(wishes.options)
    if wishes.is_direct:
        allowed = NORMAL_EQUATION_ERROR
    qr = _route(wishes, "qr", rows)
    return qr._replace(form="cholesky", allowed_error=allowed), qr._replace(name="qr") if wishes.is_direct else qr


def _passes_route(is_pinball: bool) -> Route:
    """Its solver fits samples and bands of the rows in the loop. The method and the form are those of such fits."""
    inner = _on_a_factor(_Wishes(Options(loss="absolute")))
    return inner[0]._replace(name=inner[0].name if is_pinball else "newton", solver=in_passes, inner=inner)


def _arrival_route(shape: Shape, wishes: _Wishes) -> Route:
    options = wishes.options
    if options.batch_size is None:  # the last window may be short, but that mustn't shrink its batches
        wishes = _Wishes(replace(options, batch_size=usual_batch(max(shape.length, 1))))
    # The levels, the mean weight and the curvature would otherwise be those of the rows so far.
    surveys = shape.is_rereadable and (wishes.needs_all_rows_first or wishes.chooses_momentum or shape.is_uneven)
    steps = 1 if options.count == "epochs" else MOST_STEPS  # one pass
    route = _route(wishes, "compressed", solver=as_rows_arrive, usual_steps=steps, surveys=surveys)
    is_alone = wishes.needs_no_factor and shape.is_rereadable and shape.features > WIDE_COLUMNS and shape.rows
    return route._replace(form="rows alone") if is_alone and not surveys else route


def _suits_a_working_set(shape: Shape, wishes: _Wishes) -> bool:
    """Whether a fit with kinks should take only some of the columns at a time."""
    options, m, n = wishes.options, shape.rows, shape.features
    is_plain = wishes.is_automatic and options.compress and not (options.keeps_history or options.is_pinball)
    if not (options.has_kinks and is_plain and n > WORKING_SET_COLUMNS and shape.kind != "compressed"):
        return False
    if not is_given(options.l1):  # bounds alone leave most slopes free
        return m < n
    return shape.kind == "sparse" or not options.is_squared or n > FACTORED_LASSO_COLUMNS or m < 4 * n


def _suits_bytes(shape: Shape, wishes: _Wishes) -> bool:
    options, m, n = wishes.options, shape.rows, shape.features
    is_wide_and_tall = BYTE_COLUMNS.get(shape.kind, np.inf) <= n <= min(m / BYTE_ROWS_PER_COLUMN, MAX_FALLBACK_COLUMNS)
    is_plain = wishes.is_refined and not options.has_kinks and options.validation is None
    return is_plain and is_wide_and_tall and shape.multiplies_bytes


def _suits_passes(shape: Shape, wishes: _Wishes, otherwise: Route) -> bool:
    """In memory, a loss of the user's goes to L-BFGS, which asks less of it. So do very many columns."""
    is_narrow = shape.features <= NEWTON_COLUMNS and otherwise.form != "matrix-free"
    return wishes.may_take_passes and (
        shape.kind == "compressed" or (is_narrow and as_loss(wishes.options.loss).is_convex)
    )


def _probe_steps(shape: Shape, wishes: _Wishes, can_factor: bool) -> int:
    """As many as a factor would cost; 0 if the matrix-free route shouldn't be tried."""
    options, m, n = wishes.options, shape.rows, shape.features
    needs_a_factor = (
        options.has_kinks or options.precondition == "whiten" or (options.is_pinball and wishes.is_automatic)
    )
    if needs_a_factor or wishes.is_direct:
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
    if not (wishes.is_automatic and options.is_squared) or shape.kind == "device":  # whose products are cheap
        return 0
    # Independent columns have the best condition that one can hope for (Marchenko and Pastur, 1967).
    best_condition = (1 + math.sqrt(n / m)) / (1 - math.sqrt(n / m))
    budget = n / COLUMNS_PER_STEP * (1 + 4 * n / m)  # the second term is for the factorization and its inverse
    budget /= 2 if _suits_bytes(shape, wishes) else 1
    return math.ceil(budget) if expected_steps(best_condition) < budget else 0
