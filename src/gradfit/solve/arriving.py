"""Mini-batch descent on a stream, as its rows arrive. Batches are drawn from one window of rows at a time.

The rows are compressed on the way, which gives the cost and the error. Until the first pass has ended, the first
window stands in for them all, and the run can't converge.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import jax
import numpy as np

from gradfit.core.arrays import EPS, as_step
from gradfit.core.cost import Problem
from gradfit.core.loop import State
from gradfit.core.objective import Place, Pool
from gradfit.core.penalty import Penalty
from gradfit.core.result import RUNNING, Result
from gradfit.core.task import Recipe, Task
from gradfit.data.compressed import Compressed
from gradfit.data.compression import compress_chunk
from gradfit.data.other_rows import stacked_costs
from gradfit.data.rows import Rows
from gradfit.data.schema import Schema
from gradfit.data.sources import merged
from gradfit.data.streams import Stream
from gradfit.options import Options
from gradfit.progress import progress_bar
from gradfit.solve import driver, runs
from gradfit.solve.driver import Run
from gradfit.solve.held_out import Validation, with_validation
from gradfit.solve.on_rows import problem_of_rows
from gradfit.solve.padding import with_longer_pool
from gradfit.solve.plan import Plan, suits_the_rows_alone
from gradfit.solve.prepare import Grid, Prepared, as_task, factored, place_in_rows, prepare, shape_of


def run_as_rows_arrive(
    stream: Stream, options: Options, validation: Validation, grid: Grid | None = None
) -> tuple[Prepared, Run]:
    _check_passes(stream, options)
    windows = stream.windows(options.batch_size)
    first = next(windows, None)
    if first is None:
        raise ValueError("there are no rows to fit")
    if options.batch_size is None:  # the last window may be short, but that mustn't shrink its batches
        options = replace(options, batch_size=options.sampler.extent(max(len(first), 1)).batch_size)
    windows, descent = chain([first], windows), _Descent(options, validation, grid)
    if stream.rereadable and (_needs_all_rows_first(options) or _gains_from_all_rows(first, options)):
        windows = stream.in_schema(descent.survey(windows).schema).windows(options.batch_size)
    else:
        windows = _in_columns(first.schema, windows)
        if stream.rereadable and first.used and suits_the_rows_alone(first.features, options, is_stream=True):
            descent.stand_in = prepare(first, Plan("rows alone"), options)
    with progress_bar(options.progress, "rows", None) as report:
        while descent.take_pass(windows, report) and stream.rereadable and options.max_steps is not None:
            windows = stream.in_schema(descent.schema).windows(options.batch_size)
    return descent.finish(stream)


class _Descent:
    """The host's side of the run. These are set once the first rows have come."""

    prepared: Prepared
    recipe: Recipe
    task: Task
    state: State
    result: Result

    def __init__(self, options: Options, validation: Validation, grid: Grid | None) -> None:
        self.options, self.validation, self.grid = options, validation, grid
        self.seen: Compressed | None = None
        self.has_seen_all, self.rows_seen, self.rows_read = False, 0, 0
        self.pass_start = options.resume.place if options.resume else Place()
        self.step = options.steps_done
        self.has_begun = False
        self.stand_in: Prepared | None = None  # the first window, for a run that needs no factor
        self.windows_seen = 0

    @property
    def schema(self) -> Schema | None:
        assert self.seen is not None
        return self.stand_in.unmeasured.tally.schema if self.stand_in and self.stand_in.unmeasured else self.seen.schema

    def survey(self, windows: Iterator[Rows]) -> Compressed:
        """A pass that takes no steps."""
        for window in windows:
            self._compress(window)
        self.has_seen_all = True
        assert self.seen is not None
        return self.seen

    def take_pass(self, windows: Iterator[Rows], report: driver.Report) -> bool:
        """Whether the run goes on after it."""
        step, epoch = map(int, self.pass_start)
        for window in windows:
            if self.has_begun and not self._goes_on():  # asked only now, so that reading overlaps the steps
                return self._end_pass(None)
            if not self.has_seen_all:
                self._compress(window)
            if not window.used:
                continue
            place, extent = Place(as_step(step), as_step(epoch)), self.options.sampler.extent(len(window))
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

    def finish(self, stream: Stream) -> tuple[Prepared, Run]:
        settings = self.task.settings._replace(max_steps=as_step(self.step))
        if (np.asarray(self.state.verdict.status) == RUNNING).any():  # the rows ran out before the steps
            self._see(*runs.judge(self.recipe, self.task._replace(settings=settings), self.state, settings.max_steps))
        result = jax.tree.map(np.asarray, self.result)
        if (unmeasured := self.prepared.unmeasured) is None:
            return self.prepared, Run(_with_true_costs(result, self.prepared.problem), self.state, self.pass_start)
        assert self.seen is not None
        options, pool, count = self.options, self.prepared.pool, self.windows_seen
        read = Stream(lambda: islice(stream.windows(options.batch_size), count), rereadable=True)
        unmeasured.rows, unmeasured.tally = read, replace(self.seen, schema=self.schema)
        unmeasured.prepare = lambda: factored(merged(read.compressed_parts(False)), options)._replace(pool=pool)
        return self.prepared, Run(unmeasured.settled(result, settings.theta0), self.state, self.pass_start)

    def _compress(self, window: Rows) -> None:
        if self.stand_in:  # only to count the rows
            window = replace(window, X=window.y, schema=None, given_precision=EPS)
        self.seen = compress_chunk(window) if self.seen is None else self.seen + compress_chunk(window)
        self.rows_seen, self.windows_seen = self.rows_seen + len(window), self.windows_seen + 1

    def _begin(self, pool: Pool) -> None:
        self._stand_on_rows_seen(pool)
        if self.options.resume:
            if self.has_seen_all:
                place_in_rows(self.prepared, self.recipe, self.options)  # which refuses other rows, where it must
            self._see(*runs.resume(self.recipe, self.task, self.options.resume.state))
        else:
            self._see(*runs.advance(self.recipe, self.task, runs.start(self.recipe, self.task), as_step(0)))
        self.has_begun = True

    def _take_window(self, pool: Pool) -> int:
        """The step at which the next window begins."""
        self.task, first = (
            with_longer_pool(self.recipe, driver.in_dtype(self.task._replace(pool=pool))),
            pool.place.step,
        )
        assert pool.extent is not None
        if self.options.count == "epochs":
            self._see(runs.through_pool(self.recipe, self.task, self.state), self.result)
            return int(first)
        last = min(int(first) + self.options.sampler.per_epoch(pool.extent), np.iinfo(np.int32).max)
        self._see(*runs.advance(self.recipe, self.task, self.state, as_step(last)))
        self.step = max(self.step, min(last, int(self.task.settings.max_steps)))
        return last

    def _end_pass(self, next_epoch: int | None) -> bool:
        """`next_epoch` is None if the pass was cut short."""
        was_provisional, is_complete = not self.has_seen_all, next_epoch is not None
        is_step = self.options.count == "epochs" and self.step < int(self.task.settings.max_steps)
        self.step += 1 if is_step else 0
        if next_epoch is not None:
            self.has_seen_all, self.pass_start = True, Place(as_step(self.step), as_step(next_epoch))
        if was_provisional:
            assert self.task.pool is not None
            self._stand_on_rows_seen(self.task.pool)
        if was_provisional or is_step:
            self._see(*runs.judge(self.recipe, self.task, self.state, as_step(self.step)))
        return is_complete and self._goes_on()

    def _stand_on_rows_seen(self, pool: Pool) -> None:
        assert self.seen is not None
        shape_of(self.seen, self.options)
        first_window = self.prepared.pool if self.has_begun else pool.rows  # the last may be short
        self.prepared = (self.stand_in or factored(self.seen, self.options))._replace(pool=first_window)
        self.prepared = with_validation(self.prepared, self.validation, self.schema, self.options)
        recipe, task = as_task(self.prepared, self.options, self.grid, is_arriving=True)
        if not self.has_seen_all and self.options.stop == "error":
            task = task._replace(settings=task.settings._replace(tol=np.zeros_like(task.settings.tol)))
        self.recipe, self.task = recipe, with_longer_pool(recipe, driver.in_dtype(task._replace(pool=pool)))

    def _rows(self, window: Rows) -> Problem:
        """With weights whose mean over the rows seen is 1."""
        assert self.seen is not None
        if window.weights is not None or self.seen.weight != self.rows_seen:
            weights = np.ones((len(window), 1)) if window.weights is None else window.weights
            window = replace(window, weights=weights / (self.seen.weight / self.rows_seen))
        options = self.options
        problem = problem_of_rows(window, Penalty(), options.intercept, options.float_type, is_pool=True)
        return problem._replace(total_weight=float(len(window)))

    def _goes_on(self) -> bool:
        is_finite = np.isfinite(np.asarray(self.state.point.phi)).all(axis=(-2, -1))
        return bool((is_finite & (np.asarray(self.state.verdict.status) == RUNNING)).any())

    def _see(self, state: State, result: Result) -> None:
        self.state, self.result = state, result
        if watcher := driver.WATCHER.get():
            watcher.see(result)


def _check_passes(stream: Stream, options: Options) -> None:
    if stream.rereadable:
        return
    once = "an iterator can be read only once; pass arrays, a file or a list of chunks"
    if _needs_all_rows_first(options):
        raise ValueError(f"precondition, standardize and stop='cost_change' need a pass before the steps, and {once}")
    if options.count == "epochs" and (options.max_steps or 0) > 1:
        raise ValueError(f"max_steps counts epochs, so this needs more than one pass over the rows, and {once}")
    if options.resume and options.resume.place.step != options.resume.steps:
        raise ValueError(f"that run stopped within a pass, so its rows must be read again from the start, and {once}")


def _needs_all_rows_first(options: Options) -> bool:
    return (
        options.chosen_precondition(has_factor=True) != "none" or options.stop == "cost_change" or options.standardize
    )


def _gains_from_all_rows(first: Rows, options: Options) -> bool:
    """The levels, the mean weight and the curvature would otherwise be those of the rows so far."""
    has_levels = first.schema is not None and any(column.kind == "text" for column in first.schema.features)
    return has_levels or options.chooses_momentum or first.weights is not None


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
