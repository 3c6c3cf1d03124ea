"""Mini-batch descent on a stream, as its rows arrive. Batches are drawn from one window of rows at a time.

The rows are compressed on the way, which gives the cost and the error. Until the first pass has ended, the first
window stands in for them all, and the run can't converge.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import jax
import numpy as np

from gradfit.core.cost import Problem
from gradfit.core.loop import State
from gradfit.core.objective import Place, Pool
from gradfit.core.penalty import Penalty
from gradfit.core.result import RUNNING, Result
from gradfit.core.task import Recipe, Task
from gradfit.data.compressed import compress_chunk
from gradfit.data.given import merged
from gradfit.data.other_rows import stacked_costs
from gradfit.data.rows import Rows
from gradfit.data.schema import Schema
from gradfit.data.source import Source, require_terms
from gradfit.data.streams import Stream
from gradfit.linalg import EPS, as_step
from gradfit.solve import Plan, driver
from gradfit.solve.on_rows import problem_of_rows
from gradfit.solve.padding import with_longer_pool
from gradfit.solve.prepare import Grid, Prepared, as_task, factored, place_in_rows, prepare, with_validation
from gradfit.solve.running import Solution, finalised
from gradfit.support.output import progress_bar


def as_rows_arrive(source: Source, plan: Plan, grid: Grid | None = None) -> Solution:
    """The result of a sweep's grid is not yet finalised."""
    stream, descent = source.data, _Descent(plan, grid)
    size = descent.batches.sampler.batch_size
    windows = stream.windows(size)
    windows = chain([first := next(windows)], windows)
    if plan.route.surveys:
        for window in windows:
            descent.compress(window)
        descent.has_seen_all, windows = True, stream.in_schema(descent.schema).windows(size)
    else:
        windows = _in_columns(first.schema, windows)
    if plan.route.form == "rows alone":
        descent.stand_in, descent.first_schema = prepare(Source(first), plan), first.schema
    with progress_bar(plan.controls.progress, "rows", None) as report:
        while descent.take_pass(windows, report) and stream.rereadable and plan.controls.max_steps is not None:
            windows = stream.in_schema(descent.schema).windows(size)
    prepared, result = descent.prepared, descent.finish(stream)
    seen = Source.of(replace(descent.seen, schema=descent.schema))
    return Solution(
        seen, plan, prepared, result if grid else finalised(result, prepared, plan), descent.state, descent.pass_start
    )


class _Descent:
    """The host's side of the run. These are set once the first rows have come."""

    prepared: Prepared
    recipe: Recipe
    task: Task
    state: State
    result: Result

    def __init__(self, plan: Plan, grid: Grid | None) -> None:
        assert plan.route.batches is not None
        self.plan, self.controls, self.batches, self.grid = plan, plan.controls, plan.route.batches, grid
        self.seen: Any = None  # the rows so far, compressed
        self.has_begun = self.has_seen_all = False
        self.rows_seen = self.rows_read = self.windows_seen = 0
        self.pass_start = self.controls.resume.place if self.controls.resume else Place()
        self.step = self.controls.steps_done
        self.stand_in: Prepared | None = None  # the first window, for a run that needs no factor
        self.first_schema: Schema | None = None

    @property
    def schema(self) -> Schema | None:
        return self.first_schema if self.stand_in else self.seen.schema

    def take_pass(self, windows: Iterator[Rows], report: driver.Report) -> bool:
        """Whether the run goes on after it."""
        step, epoch = map(int, self.pass_start)
        for window in windows:
            if self.has_begun and not self._goes_on():  # asked only now, so that reading overlaps the steps
                return self._end_pass(None)
            if not self.has_seen_all:
                self.compress(window)
            if not window.used:
                continue
            place, extent = Place(as_step(step), as_step(epoch)), self.batches.sampler.extent(len(window))
            pool = Pool(self._rows(window), place, extent)
            if not self.has_begun:
                self._begin(pool)
            step, epoch = self._take_window(pool), epoch + 1
            self.rows_read += len(window)
            report(self.rows_read, "")
            if self.step >= self.task.settings.max_steps:
                return self._end_pass(None)
        if epoch == self.pass_start.epoch:
            raise ValueError(
                "the chunks gave no rows on a later pass" if self.has_begun else "there are no rows to fit"
            )
        return self._end_pass(epoch)

    def finish(self, stream: Stream) -> Result:
        settings = self.task.settings._replace(max_steps=as_step(self.step))
        if (np.asarray(self.state.verdict.status) == RUNNING).any():  # the rows ran out before the steps
            self._see(*driver.judge(self.recipe, self.task._replace(settings=settings), self.state, settings.max_steps))
        result = jax.tree.map(np.asarray, self.result)
        if (unmeasured := self.prepared.unmeasured) is None:
            return _with_true_costs(result, self.prepared.problem)
        spec, size, pool, count = self.plan.spec, self.batches.sampler.batch_size, self.prepared.pool, self.windows_seen
        unmeasured.rows = read = Stream(lambda: islice(stream.windows(size), count), rereadable=True)
        unmeasured.prepare = lambda: factored(merged(read.compressed_parts(False)), spec)._replace(pool=pool)
        return unmeasured.settled(result, settings.theta0)

    def compress(self, window: Rows) -> None:
        if self.stand_in:  # only to count the rows
            window = replace(window, X=window.y, schema=None, given_precision=EPS)
        self.seen = compress_chunk(window) if self.seen is None else self.seen + compress_chunk(window)
        self.rows_seen, self.windows_seen = self.rows_seen + len(window), self.windows_seen + 1

    def _begin(self, pool: Pool) -> None:
        self._stand_on_rows_seen(pool)
        if self.controls.resume:
            if self.has_seen_all:
                place_in_rows(self.prepared, self.plan)  # which refuses other rows, where it must
            self._see(*driver.resumed(self.recipe, self.task, self.controls.resume.state))
        else:
            self._see(*driver.advance(self.recipe, self.task, driver.start(self.recipe, self.task), as_step(0)))
        self.has_begun = True

    def _take_window(self, pool: Pool) -> int:
        """The step at which the next window begins."""
        self.task, first = (
            with_longer_pool(self.recipe, driver.in_dtype(self.task._replace(pool=pool))),
            pool.place.step,
        )
        if self.batches.count == "epochs":
            self._see(driver.through_pool(self.recipe, self.task, self.state), self.result)
            return int(first)
        last = min(int(first) + self.batches.sampler.per_epoch(pool.extent), np.iinfo(np.int32).max)
        self._see(*driver.advance(self.recipe, self.task, self.state, as_step(last)))
        self.step = max(self.step, min(last, int(self.task.settings.max_steps)))
        return last

    def _end_pass(self, next_epoch: int | None) -> bool:
        """`next_epoch` is None if the pass was cut short."""
        was_provisional, is_complete = not self.has_seen_all, next_epoch is not None
        is_step = self.batches.count == "epochs" and self.step < int(self.task.settings.max_steps)
        self.step += 1 if is_step else 0
        if next_epoch is not None:
            self.has_seen_all, self.pass_start = True, Place(as_step(self.step), as_step(next_epoch))
        if was_provisional:
            assert self.task.pool is not None
            self._stand_on_rows_seen(self.task.pool)
        if was_provisional or is_step:
            self._see(*driver.judge(self.recipe, self.task, self.state, as_step(self.step)))
        return is_complete and self._goes_on()

    def _stand_on_rows_seen(self, pool: Pool) -> None:
        require_terms(self.seen)
        first_window = self.prepared.pool if self.has_begun else pool.rows  # the last may be short
        self.prepared = (self.stand_in or factored(self.seen, self.plan.spec))._replace(pool=first_window)
        self.prepared = with_validation(self.prepared, self.schema, self.plan)
        recipe, task = as_task(self.prepared, self.plan, self.grid, Place())
        if not self.has_seen_all and self.controls.stop == "error":
            task = task._replace(settings=task.settings._replace(tol=np.zeros_like(task.settings.tol)))
        self.recipe, self.task = recipe, with_longer_pool(recipe, driver.in_dtype(task._replace(pool=pool)))

    def _rows(self, window: Rows) -> Problem:
        """With weights whose mean over the rows seen is 1."""
        if window.weights is not None or self.seen.weight != self.rows_seen:
            weights = np.ones((len(window), 1)) if window.weights is None else window.weights
            window = replace(window, weights=weights / (self.seen.weight / self.rows_seen))
        problem = problem_of_rows(window, Penalty(), self.plan.spec.intercept, self.controls.float_type, is_pool=True)
        return problem._replace(total_weight=float(len(window)))

    def _goes_on(self) -> bool:
        is_finite = np.isfinite(np.asarray(self.state.point.phi)).all(axis=(-2, -1))
        return bool((is_finite & (np.asarray(self.state.verdict.status) == RUNNING)).any())

    def _see(self, state: State, result: Result) -> None:
        self.state, self.result = state, result
        if watcher := driver.WATCHER.get():
            watcher.see(result)


def _in_columns(schema: Schema | None, windows: Iterator[Rows]) -> Iterator[Rows]:
    for window in windows:
        if schema and window.schema and (wider := schema | window.schema) != schema:
            raise ValueError(
                f"the term {min(set(wider.terms) - set(schema.terms))!r} first appears after the steps have begun; "
                "pass a file or a list of chunks, whose levels can be found beforehand"
            )
        yield window.recoded(schema)


def _with_true_costs(result: Result, problem: Problem) -> Result:
    """On all the rows that were read."""
    if result.history is None:
        return result
    theta = np.asarray(result.history.theta)
    with np.errstate(all="ignore"):
        cost = stacked_costs(theta, problem).sum(axis=-1).astype(theta.dtype)
    return result._replace(history=result.history._replace(cost=cost))
