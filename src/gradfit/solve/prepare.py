"""From data and a route to the problem that the loop runs on, and its preconditioner."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.cost import Problem, compressed_problem
from gradfit.core.losses import as_loss
from gradfit.core.objective import Place, Pool
from gradfit.core.penalty import Penalty
from gradfit.core.result import DIVERGED, Result, Status
from gradfit.core.stopping import BLOWN_UP
from gradfit.core.task import Recipe, Settings, Task, for_the_rows
from gradfit.data.compressed import Compressed, compress_by_cholesky, compress_by_products, compress_by_qr
from gradfit.data.devices import cpu_devices, default_device
from gradfit.data.moments import column_spreads, means_and_variances, second_moments
from gradfit.data.other_rows import in_columns, mean_squared_errors
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import Schema
from gradfit.data.source import Source
from gradfit.data.streams import Stream
from gradfit.errors import check_factor_size
from gradfit.linalg import Array, absolute, as_step
from gradfit.linalg.matrices import Sparse
from gradfit.linalg.preconditioner import Face, Precondition, Preconditioner, precondition
from gradfit.linalg.rank import curved_subspace, unexamined_space
from gradfit.methods.proximal import face_of
from gradfit.solve import Controls, Plan, Route
from gradfit.solve.matrix_free import probe, scaling_of
from gradfit.solve.on_rows import Blocked, HostMatrix, HostProducts, problem_of_rows
from gradfit.solve.padding import with_longer_products, with_more_rows
from gradfit.spec import Spec
from gradfit.support.checks import Seed, key_words
from gradfit.support.jax_settings import own_settings

_UNCHANGED = 1e-10  # of the squares of y and of the residuals: a smaller difference is rounding
_BLOCKED_VALUES, _BLOCKED_COLUMNS = 2**21, 32
_LARGE_OFFSET = 100  # times the spread: a larger mean costs the gradient enough digits to be worth a centred copy


@dataclass
class Unmeasured:
    """For steps that need no factor. One is made only if asked for, and if the rows are still those fitted."""

    rows: Rows | Stream
    penalty: Penalty
    y_scale: np.ndarray
    prepare: Callable[[], Any]  # in the usual way

    def settled(self, result: Result, theta0: Any) -> Result:
        """With the costs that the loop left out, from one pass for all the runs of a sweep."""
        history, has_costs = result.history, not np.isnan(result.cost).all()
        ends = np.reshape(result.theta, (-1, *result.theta.shape[-2:]))
        on_the_way = ends[:0] if has_costs or history is None else history.theta[history.step >= 0]
        costs = self._costs(np.concatenate([ends, on_the_way]))
        self._ends, self._end_costs = ends, costs[: len(ends)]
        if has_costs:
            return result
        cost, usual = self._end_costs.reshape(result.cost.shape), (self.y_scale**2).sum()
        if (cost > BLOWN_UP * usual).any():
            starts = np.zeros_like(ends[0]) if theta0 is None else theta0
            usual = max(usual, self._costs(np.reshape(starts, (-1, *ends.shape[1:]))).max())
        if history is not None:
            history = history._replace(cost=np.array(history.cost))
            history.cost[history.step >= 0] = costs[len(ends) :]
        status = Status(np.where(cost <= BLOWN_UP * usual, result.status.code, DIVERGED))
        return result._replace(cost=cost, status=status, history=history)

    @cached_property
    @own_settings()
    def measured(self) -> Any:
        """What `prepare` gives, or None if the rows have changed."""
        noise = _UNCHANGED * (self.y_scale**2).sum()
        is_same = np.allclose(self._costs(self._ends), self._end_costs, _UNCHANGED, noise, equal_nan=True)
        return self.prepare() if is_same else None

    @np.errstate(all="ignore")
    def _costs(self, thetas: np.ndarray) -> np.ndarray:
        ridges = (self.penalty.l2 * thetas[:, 1:] * thetas[:, 1:]).sum(axis=1)
        return (mean_squared_errors(thetas, self.rows) + ridges).sum(axis=1) / 2


class Prepared(NamedTuple):
    """One of `compressed`, `fingerprint` and `unmeasured` is set."""

    problem: Any  # for the compiled loop, if the solver uses that
    preconditioner: Preconditioner
    penalty: Penalty
    compressed: Any = None
    fingerprint: Any = None
    unmeasured: Unmeasured | None = None
    host: HostProducts | None = None  # keeps the problem's X alive
    pool: Problem | None = None  # the rows that mini-batches are drawn from
    validation: Problem | None = None

    @np.errstate(all="ignore")  # collinear columns have no inverse
    def face(self, intercept: bool, theta: Array, may_move: Array) -> Face:
        return face_of(self.compressed.as_factor(), self.penalty, intercept, theta, may_move)

    @property
    def is_singular(self) -> bool:
        """Whether there is no factor, and there are flat directions other than constant columns."""
        found = self.preconditioner
        return not self.compressed and bool((found.undetermined[1:] & (found.spread > 0)).any())

    def precondition(self, route: Route) -> Precondition:
        return route.if_collinear if route.if_collinear and self.is_singular else route.precondition

    def for_the_loop(self, plan: Plan) -> Preconditioner:
        if self.compressed and not plan.route.on_rows:
            return self.preconditioner
        return for_the_rows(self.preconditioner, self.problem, as_loss(plan.spec.loss))


class Grid(NamedTuple):
    """The runs of a sweep that share a compiled call."""

    rates: np.ndarray
    seeds: Sequence[Seed]


def prepare(source: Source, plan: Plan) -> Prepared | None:
    """None if the data turns out not to suit the route's form."""
    (spec, route, controls), rows = plan, source.data
    if route.form == "compressed":
        prepared: Prepared | None = factored(source.whole, spec)
    elif route.form == "matrix-free":
        prepared = _matrix_free(rows, plan)
    else:
        prepared = _unmeasured(rows, plan) if route.form == "rows alone" else _with_a_factor(rows, plan)
        if prepared and route.on_rows:
            padded, in_place = (
                with_more_rows(rows) if route.pads_rows else rows,
                is_sparse(rows.X) and not spec.has_kinks,
            )
            problem, host = _on_rows(padded, prepared.penalty, plan, in_place, _suits_blocks(rows, prepared, plan))
            prepared = prepared._replace(problem=problem, host=host)
    if prepared and route.batches:
        pool = prepared.problem
        if not route.on_rows or prepared.host or len(pool.y) != len(rows):
            rows = rows.with_weights_in_range()
            pool = problem_of_rows(rows, prepared.penalty, spec.intercept, controls.float_type, is_pool=True)
        prepared = prepared._replace(pool=pool)
    return prepared and with_validation(prepared, source.described.schema, plan)


def first_prepared(source: Source, plans: Iterable[Plan]) -> tuple[int, Prepared]:
    """With the place of its plan."""
    for place, plan in enumerate(plans):
        if prepared := prepare(source, plan):
            return place, prepared
    raise too_collinear(source.shape.features)


def too_collinear(features: int) -> ValueError:
    return ValueError(
        f"the columns are too nearly collinear to fit without a factor, and {features:,} are too many for one; "
        "add a penalty with l2, or raise max_steps"
    )


def _with_a_factor(rows: Rows, plan: Plan) -> Prepared | None:
    if plan.route.form == "qr":
        return factored(compress_by_qr(rows), plan.spec)
    if not rows.is_tall:
        return None
    if plan.route.form == "float32 cholesky":
        compressed = compress_by_cholesky(rows, second_moments(rows, np.float32), plan.route.allowed_error, np.float32)
    else:
        compressed = compress_by_products(rows, plan.route.allowed_error)
    return None if compressed is None else factored(compressed, plan.spec)


def _unmeasured(rows: Rows, plan: Plan) -> Prepared | None:
    """Its problem is a blank row, whose cost is NaN."""
    (mean, variance), spec = means_and_variances(rows), plan.spec
    if not np.isfinite(variance).all():
        return None
    penalty = spec.penalty(rows.features, partial(column_spreads, rows))
    scaling = scaling_of(mean, variance, rows, penalty, spec.intercept)
    X, y = np.zeros((1, rows.features)), np.full((1, rows.y.shape[1]), np.nan)
    usual = [plan._replace(route=route) for route in plan.route.inner]
    unmeasured = Unmeasured(rows, penalty, np.asarray(scaling.y_scale), lambda: first_prepared(Source(rows), usual)[1])
    return Prepared(Problem(X, y, float(spec.intercept), None, 1.0, penalty), scaling, penalty, unmeasured=unmeasured)


def as_task(
    prepared: Prepared, plan: Plan, grid: Grid | None = None, place: Place | None = None
) -> tuple[Recipe, Task]:
    """What the loop is given."""
    problem, preconditioner, (_, route, controls) = prepared.problem, prepared.for_the_loop(plan), plan
    shape, has_factor = (len(preconditioner.mean) + 1, len(preconditioner.y_scale)), bool(prepared.compressed)
    may_copy = has_factor and not isinstance(problem.X, HostMatrix | Blocked | Sparse)
    recipe = plan.recipe(
        shape[0] * shape[1] * (len(grid.rates) * len(grid.seeds) if grid else 1),
        precondition=prepared.precondition(route),
        centres=may_copy and (not route.on_rows or _is_offset(preconditioner)),
        may_be_flat=has_factor and bool(preconditioner.undetermined.any()),
        measures=not prepared.unmeasured,
    )
    settings = plan.settings(shape, controls.float_type)
    if recipe.precondition == "centre" and route.is_automatic and not controls.resume:
        settings = settings._replace(theta0=None)  # a start's flat part would stay for good
    place = place or place_in_rows(prepared, plan)
    return recipe, Task(
        problem=problem,
        preconditioner=preconditioner,
        settings=_for_each_run(settings, shape, controls, grid) if grid else settings,
        pool=prepared.pool and Pool(prepared.pool, place),
        validation=prepared.validation,
    )


def outline(prepared: Prepared) -> np.ndarray:
    """A few numbers that tell these rows from others."""
    found = prepared.preconditioner
    return np.hstack([found.rows, found.mean, found.spread, found.y_scale])


def place_in_rows(prepared: Prepared, plan: Plan) -> Place:
    """Where in the rows the run stands. With new rows, a resumed run begins an epoch."""
    earlier = plan.controls.resume
    if earlier is None:
        return Place()
    before, now = earlier.outline, outline(prepared)
    if before.shape == now.shape and np.allclose(before, now, rtol=1e-9, atol=0):
        return earlier.place
    if earlier.state is not None and (plan.route.precondition != "none" or plan.route.chooses_rate):
        raise ValueError(
            "that run took its rate or its coordinates from its rows, so it can resume only on the same ones; "
            "to start again from its theta, pass theta0=model.theta"
        )
    return Place(as_step(earlier.steps), as_step(max(earlier.steps, earlier.place.epoch)))


def _for_each_run(settings: Settings, shape: tuple[int, int], controls: Controls, grid: Grid) -> Settings:
    rates, seeds = grid.rates.astype(controls.float_type), np.stack([key_words(seed) for seed in grid.seeds])
    settings = settings._replace(tuning=settings.tuning._replace(learning_rate=rates), seed=seeds)
    if settings.theta0 is None:
        return settings
    starts = [replace(controls, seed=seed).start(shape, controls.float_type) for seed in grid.seeds]
    return settings._replace(theta0=np.stack(starts))  # type: ignore[arg-type]


def _is_offset(preconditioner: Preconditioner) -> bool:
    return bool((absolute(preconditioner.mean) > _LARGE_OFFSET * preconditioner.spread).any())


def _suits_blocks(rows: Rows, prepared: Prepared, plan: Plan) -> bool:
    """Once narrow rows outgrow the cache, a plain step on blocks takes about half the time."""
    is_plain = (
        plan.spec.is_squared and not (plan.route.batches or plan.spec.has_kinks) and isinstance(rows.X, np.ndarray)
    )
    is_long = rows.values >= _BLOCKED_VALUES and rows.features <= _BLOCKED_COLUMNS
    return is_plain and is_long and not _is_offset(prepared.preconditioner)


def factored(compressed: Compressed, spec: Spec) -> Prepared:
    factor = compressed.as_factor()
    penalty = spec.penalty(factor.features, lambda: factor.spread)
    if penalty.has_ridge or penalty.kinks is not None:
        check_factor_size(factor.features, factor.features)
    with np.errstate(all="ignore"):  # collinear columns have no inverse
        find_subspace = unexamined_space if spec.has_kinks and spec.is_squared else curved_subspace
        preconditioner = precondition(factor, penalty.l2, spec.intercept, find_subspace)
    return Prepared(compressed_problem(factor, penalty, spec.intercept), preconditioner, penalty, compressed)


def _matrix_free(rows: Rows, plan: Plan) -> Prepared | None:
    penalty = plan.spec.penalty(rows.features, partial(column_spreads, rows))
    problem, host = _on_rows(rows, penalty, plan, in_place=plan.route.pads_rows or is_sparse(rows.X))
    if host is not None and plan.spec.is_squared:
        problem = with_longer_products(problem)
    if (found := probe(rows, problem, plan)) is None:
        return None
    prepared = Prepared(problem, found[0], penalty, fingerprint=found[1], host=host)
    # A factor judges the rank better, and on dense rows it costs little more.
    return None if prepared.is_singular and plan.route.has_fallback and not is_sparse(rows.X) else prepared


def _on_rows(
    rows: Rows, penalty: Penalty, plan: Plan, in_place: bool, in_blocks: bool = False
) -> tuple[Problem, HostProducts | None]:
    rows, dtype, host = rows.with_weights_in_range(), plan.controls.float_type, None
    matrix: Any = None
    if rows.on_host and default_device() in cpu_devices():
        host = HostProducts(rows) if in_place else None
        matrix = Blocked.of(rows.X, dtype) if in_blocks else host.matrix if host else None
    return problem_of_rows(rows, penalty, plan.spec.intercept, dtype, matrix), host


def with_validation(prepared: Prepared, schema: Schema | None, plan: Plan) -> Prepared:
    """With those rows as a problem in the columns of the fit."""
    (spec, _, controls), found = plan, prepared.preconditioner
    if controls.validation is None:
        return prepared
    try:
        source = Source.of(in_columns(controls.validation, schema, len(found.mean), len(found.y_scale)))
        if not source.described.weight:
            raise ValueError("there are no rows of positive weight")
        if rows := source.in_memory:
            rows.require_finite()
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None
    if rows and not (spec.is_squared and rows.features**2 < rows.X.size):  # a sparse matrix's size is its entries'
        problem = problem_of_rows(rows.with_weights_in_range(), Penalty(), spec.intercept, controls.float_type)
    else:
        problem = compressed_problem(source.compressed().whole.as_factor(), Penalty(), spec.intercept)
    return prepared._replace(validation=problem)
