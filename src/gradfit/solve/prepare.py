"""From data and a plan to the problem that the loop runs on, and its preconditioner."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradfit.core.arrays import Array, absolute, as_step
from gradfit.core.cost import Problem
from gradfit.core.losses import as_loss
from gradfit.core.matrices import Sparse
from gradfit.core.objective import Place, Pool
from gradfit.core.penalty import Penalty
from gradfit.core.preconditioner import Precondition, Preconditioner, face_of, precondition
from gradfit.core.rank import curved_subspace, unexamined_space
from gradfit.core.result import Face
from gradfit.core.seeds import Seed, key_words
from gradfit.core.task import Recipe, Settings, Task, for_the_rows
from gradfit.data.compressed import Compressed
from gradfit.data.compression import compress_by_cholesky, compress_by_qr
from gradfit.data.devices import cpu_devices, default_device
from gradfit.data.moments import column_spreads, means_and_variances, second_moments
from gradfit.data.other_rows import Fingerprint
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import NO_TERMS
from gradfit.limits import check_factor_size
from gradfit.options import Options
from gradfit.solve.host_matrix import HostMatrix, HostProducts
from gradfit.solve.matrix_free import probe, scaling_of
from gradfit.solve.on_rows import problem_of_rows
from gradfit.solve.padding import with_longer_products, with_more_rows
from gradfit.solve.plan import Plan, Shape, plans
from gradfit.solve.unmeasured import Unmeasured

_IN_PLACE_VALUES = 2**21
_LARGE_OFFSET = 100  # times the spread: a larger mean costs the gradient enough digits to be worth a centred copy


class Prepared(NamedTuple):
    """One of `compressed`, `fingerprint` and `unmeasured` is set."""

    problem: Problem
    preconditioner: Preconditioner
    penalty: Penalty
    compressed: Compressed | None = None
    fingerprint: Fingerprint | None = None
    unmeasured: Unmeasured | None = None
    host: HostProducts | None = None  # keeps the problem's X alive
    pool: Problem | None = None  # the rows that mini-batches are drawn from
    validation: Problem | None = None

    @np.errstate(all="ignore")  # collinear columns have no inverse
    def face(self, intercept: bool, theta: Array, may_move: Array) -> Face:
        assert self.compressed is not None
        return face_of(self.compressed.as_factor(), self.penalty, intercept, theta, may_move)


class Grid(NamedTuple):
    """The runs of a sweep that share a compiled call."""

    rates: np.ndarray
    seeds: Sequence[Seed]


def shape_of(data: Rows | Compressed, options: Options) -> Shape:
    """Also refuses what no route can fit."""
    if isinstance(data, Compressed):
        if not data.rows:
            raise ValueError("there are no rows of positive weight to fit")
        if not data.features:  # a stream's levels are known only now
            raise ValueError(NO_TERMS)
        return Shape("compressed", data.rows, data.features)
    if not data.used:
        raise ValueError("every weight is zero" if len(data) else "there are no rows to fit")
    if not is_sparse(data.X):
        return Shape("dense" if data.on_host else "device", data.used, data.features)
    return Shape("sparse", data.used, data.features, data.X.nnz)


def prepare(data: Rows | Compressed, plan: Plan, options: Options) -> Prepared | None:
    """None if the data turns out not to suit the plan."""
    if isinstance(data, Compressed):
        return factored(data, options)
    prepared = _for_the_cost(data, plan, options)
    if prepared is None or not options.is_batched:
        return prepared
    if options.costs_on_rows and prepared.host is None and len(prepared.problem.y) == len(data):
        return prepared._replace(pool=prepared.problem)
    rows = data.with_weights_in_range()
    return prepared._replace(
        pool=problem_of_rows(rows, prepared.penalty, options.intercept, options.float_type, is_pool=True)
    )


def _for_the_cost(data: Rows, plan: Plan, options: Options) -> Prepared | None:
    if plan.route == "matrix-free":
        return _matrix_free(data, plan, options)
    prepared = _unmeasured(data, options) if plan.route == "rows alone" else _with_a_factor(data, plan, options)
    if prepared is None or not options.costs_on_rows:
        return prepared
    rows = with_more_rows(data) if options.compress else data  # else the user wants to time a step on these rows
    in_place = is_sparse(data.X) or _is_quicker_in_place(data, prepared.preconditioner, options)
    problem, host = _on_rows(rows, prepared.penalty, options, in_place and not options.has_kinks)
    return prepared._replace(problem=problem, host=host)


def _with_a_factor(rows: Rows, plan: Plan, options: Options) -> Prepared | None:
    if plan.route == "qr":
        return factored(compress_by_qr(rows), options)
    precision = np.float32 if plan.route == "float32 cholesky" else np.float64
    compressed = compress_by_cholesky(rows, second_moments(rows, precision), plan.allowed_error, precision)
    return None if compressed is None else factored(compressed, options)


def _unmeasured(rows: Rows, options: Options) -> Prepared | None:
    """Its problem is a blank row, whose cost is NaN."""
    mean, variance = means_and_variances(rows)
    if not np.isfinite(variance).all():
        return None
    penalty = options.penalty(rows.features, column_spreads(rows) if options.standardize else None)
    scaling = scaling_of(mean, variance, rows, penalty, options)
    X, y = np.zeros((1, rows.features)), np.full((1, rows.y.shape[1]), np.nan)

    def usual() -> Prepared | None:
        return next(
            filter(None, (prepare(rows, plan, options) for plan in plans(shape_of(rows, options), options)[1:])), None
        )

    unmeasured = Unmeasured(rows, rows, penalty, np.asarray(scaling.y_scale), usual)
    return Prepared(
        Problem(X, y, float(options.intercept), None, 1.0, penalty), scaling, penalty, unmeasured=unmeasured
    )


def as_task(
    prepared: Prepared, options: Options, grid: Grid | None = None, is_arriving: bool = False
) -> tuple[Recipe, Task]:
    """What the loop is given."""
    problem, has_factor = prepared.problem, prepared.compressed is not None
    preconditioner, rows = loop_preconditioner(prepared, options), len((prepared.pool or problem).y)
    shape = (len(preconditioner.mean) + 1, len(preconditioner.y_scale))
    recipe = options.recipe(shape[0] * shape[1] * (len(grid.rates) * len(grid.seeds) if grid else 1), has_factor)
    settings = options.settings(shape, options.float_type, options.step_limit(rows, has_factor, is_arriving))
    recipe = recipe._replace(
        may_be_flat=has_factor and bool(preconditioner.undetermined.any()), measures=not prepared.unmeasured
    )
    if options.costs_on_rows or not has_factor:
        recipe = recipe._replace(
            centres=bool(_is_offset(preconditioner) and has_factor and not isinstance(problem.X, HostMatrix | Sparse))
        )
    recipe = recipe._replace(precondition=precondition_used(prepared, options))
    if recipe.precondition == "centre" and options.is_automatic and not options.resume:
        settings = settings._replace(theta0=None)  # a start's flat part would stay for good
    place = Place() if is_arriving else place_in_rows(prepared, recipe, options)
    return recipe, Task(
        problem=problem,
        preconditioner=preconditioner,
        settings=_for_each_run(settings, shape, options, grid) if grid else settings,
        pool=prepared.pool and Pool(prepared.pool, place),
        validation=prepared.validation,
    )


def precondition_used(prepared: Prepared, options: Options) -> Precondition:
    chosen = options.chosen_precondition(has_factor=prepared.compressed is not None)
    if chosen == "scale" and options.precondition is None and not prepared.compressed:
        return "centre" if is_singular(prepared.preconditioner) else chosen  # scaling would change the least norm
    return chosen


def loop_preconditioner(prepared: Prepared, options: Options) -> Preconditioner:
    if prepared.compressed is not None and not options.costs_on_rows:
        return prepared.preconditioner
    return for_the_rows(prepared.preconditioner, prepared.problem, as_loss(options.loss))


def outline(prepared: Prepared) -> np.ndarray:
    """A few numbers that tell these rows from others."""
    found = prepared.preconditioner
    return np.hstack([found.rows, found.mean, found.spread, found.y_scale])


def place_in_rows(prepared: Prepared, recipe: Recipe, options: Options) -> Place:
    """Where in the rows the run stands. With new rows, a resumed run begins an epoch."""
    earlier = options.resume
    if earlier is None:
        return Place()
    before, now = earlier.outline, outline(prepared)
    if before.shape == now.shape and np.allclose(before, now, rtol=1e-9, atol=0):
        return earlier.place
    if earlier.state is not None and (recipe.precondition != "none" or recipe.method.chooses_rate):
        raise ValueError(
            "that run took its rate or its coordinates from its rows, so it can resume only on the same ones; "
            "to start again from its theta, pass theta0=model.theta"
        )
    return Place(as_step(earlier.steps), as_step(max(earlier.steps, earlier.place.epoch)))


def _for_each_run(settings: Settings, shape: tuple[int, int], options: Options, grid: Grid) -> Settings:
    rates, seeds = grid.rates.astype(options.float_type), np.stack([key_words(seed) for seed in grid.seeds])
    settings = settings._replace(tuning=settings.tuning._replace(learning_rate=rates), seed=seeds)
    if settings.theta0 is None:
        return settings
    starts = [replace(options, seed=seed).start(shape, options.float_type) for seed in grid.seeds]
    return settings._replace(theta0=np.stack(starts))  # type: ignore[arg-type]


def is_singular(preconditioner: Preconditioner) -> bool:
    """Whether there are flat directions other than constant columns."""
    return bool((preconditioner.undetermined[1:] & (preconditioner.spread > 0)).any())


def _is_offset(preconditioner: Preconditioner) -> bool:
    return bool((absolute(preconditioner.mean) > _LARGE_OFFSET * preconditioner.spread).any())


def _is_quicker_in_place(rows: Rows, preconditioner: Preconditioner, options: Options) -> bool:
    """Once the rows outgrow the cache, BLAS in threads takes a plain step in about half of XLA's time."""
    is_plain = options.is_squared and not options.is_batched and rows.X.dtype == options.float_type == np.float64
    return is_plain and rows.values >= _IN_PLACE_VALUES and not _is_offset(preconditioner)


def factored(compressed: Compressed, options: Options) -> Prepared:
    factor = compressed.as_factor()
    penalty = options.penalty(factor.features, factor.spread if options.standardize else None)
    if penalty.has_ridge or penalty.kinks is not None:
        check_factor_size(factor.features, factor.features)
    with np.errstate(all="ignore"):  # collinear columns have no inverse
        find_subspace = unexamined_space if options.has_kinks and options.is_squared else curved_subspace
        preconditioner = precondition(factor, penalty, options.intercept, find_subspace)
    return Prepared(factor.problem(penalty, options.intercept), preconditioner, penalty, compressed)


def _matrix_free(rows: Rows, plan: Plan, options: Options) -> Prepared | None:
    penalty = options.penalty(rows.features, column_spreads(rows) if options.standardize else None)
    problem, host = _on_rows(rows, penalty, options, in_place=True)
    if host is not None and options.is_squared:
        problem = with_longer_products(problem)
    found = probe(rows, problem, options, plan.probe_steps, may_give_up=plan.has_fallback and options.is_automatic)
    if found is None:
        return None
    preconditioner, fingerprint = found
    if is_singular(preconditioner) and plan.has_fallback and not is_sparse(rows.X):
        return None  # a factor judges the rank better, and on dense rows it costs little more
    return Prepared(problem, preconditioner, penalty, fingerprint=fingerprint, host=host)


def _on_rows(rows: Rows, penalty: Penalty, options: Options, in_place: bool) -> tuple[Problem, HostProducts | None]:
    rows = rows.with_weights_in_range()
    host = HostProducts(rows) if in_place and rows.on_host and default_device() in cpu_devices() else None
    return problem_of_rows(rows, penalty, options.intercept, options.float_type, host), host
