"""From a call's arguments to checked options and opened data, and from a solution back to a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.history import joined
from gradfit.core.objective import Place
from gradfit.data.compressed import Compressed
from gradfit.data.devices import cpu_device, find_device, on_device
from gradfit.data.given import Given, compressed_parts, merged
from gradfit.data.rows import Rows, refuse_tracers
from gradfit.data.schema import Omissions
from gradfit.data.source import Source
from gradfit.data.streams import Stream
from gradfit.data.synthetic_data import Synthetic
from gradfit.data.tables import Reading
from gradfit.errors import EmptyTableError, check_factor_size
from gradfit.linalg import as_step
from gradfit.model.evidence import Evidence, Saved
from gradfit.model.fitted import when_asked
from gradfit.model.model import Model
from gradfit.options import Options, chosen
from gradfit.routes import access, measuring_route, refuse_one_pass
from gradfit.solve import Checkpoint, Controls, Plan, running
from gradfit.solve.prepare import outline
from gradfit.solve.running import Solution, finalised
from gradfit.solve.working_set import widened
from gradfit.spec import Spec
from gradfit.support.jax_settings import own_settings


class Job(NamedTuple):
    options: Options  # with the validation rows opened
    source: Source
    arguments: Mapping[str, Any]

    def model(self, solution: Solution) -> Model:
        source, (spec, route, controls), prepared, result, state, place, columns = solution
        data, theta, late = self.source.described if columns is not None else source.described, result.theta, None
        evidence: Any = _evidence(solution, self.options)
        if columns is not None:  # all other slopes are 0, so the statistics are the same
            theta = widened(np.asarray(theta), columns, data.features)
            evidence = Saved(evidence.quality, evidence.uncertainty, condition=None)
        if prepared.unmeasured:
            late = cache(partial(_measured, solution, evidence.theta))
        result = result._replace(theta=theta).squeezed()
        history, earlier = result.history, controls.resume and controls.resume.history
        if history and earlier and (earlier.validation is None) == (history.validation is None):
            history = joined(earlier, history)
        batch_size = None
        if route.batches and prepared.pool:
            batch_size = route.batches.sampler.extent(len(prepared.pool.y)).batch_size
        if route.batches and source.in_memory:  # the start of the present epoch
            length = route.batches.epoch_length(source.shape.length)
            epochs = (int(result.steps) - int(place.step)) // length
            place = Place(as_step(place.step + epochs * length), as_step(place.epoch + epochs))
        checkpoint = Checkpoint(
            arguments=chosen({**self.arguments, "resume": None, "validation": controls.validation}),
            theta=np.array(theta, np.float64),
            steps=int(result.steps),
            history=history,
            penalty=prepared.penalty,
            outline=outline(prepared),
            state=state and state._replace(history=None),
            place=place,
        )
        return Model(
            theta=np.array(result.theta, controls.float_type),
            cost=float(result.cost),
            steps=int(result.steps),
            status=result.status.name,
            method=route.name,
            precondition=None if route.is_direct else prepared.precondition(route),
            error=when_asked(lambda: late()[0]) if late else float(result.error),
            rows=source.shape.rows,
            has_intercept=bool(spec.intercept),
            history=history,
            omissions=data.omissions + Omissions(columns=data.schema.single_levels if data.schema else {}),
            schema=data.schema,
            evidence=when_asked(lambda: late()[1]) if late else evidence,
            learning_rate=None if result.learning_rate is None else float(result.learning_rate),
            momentum=None if result.momentum is None else float(result.momentum),
            is_compressed=bool(prepared.compressed) and not (route.on_rows or route.batches),
            batch_size=batch_size,
            best_step=None if result.best_step is None else int(result.best_step),
            scale=None if result.scale is None else np.asarray(result.scale).tolist(),
            checkpoint=checkpoint,
        )


def _evidence(solution: Solution, spec: Spec) -> Evidence:
    source, (_, route, _), prepared, result, *_ = solution
    rows, has_curvature = source.in_memory, spec.is_squared and not (route.is_direct or prepared.is_singular)
    caveats = {  # why there are no standard errors
        "they hold only for the squared loss": not spec.is_squared,
        "bounds restrict the estimates": spec.bounds is not None,
        "a penalty biases the estimates": spec.has_ridge or spec.has_kinks,
        "stopping early biases the estimates": result.best_step is not None,
        "the fit did not converge": not result.converged,
    }
    return Evidence(
        theta=np.array(result.theta, np.float64),
        has_intercept=bool(spec.intercept),
        caveat=next(filter(caveats.get, caveats), None),
        data=rows.copy() if rows and rows.is_small else source.again,
        compressed=prepared.compressed,
        preconditioner=prepared.preconditioner,
        fingerprint=prepared.fingerprint,
        precondition=route.precondition if has_curvature else None,
    )


@own_settings()
def _measured(solution: Solution, theta: np.ndarray) -> tuple[float, Evidence | Saved]:
    """The error and the evidence of steps on the rows alone, from a run of no steps that starts at their theta."""
    (spec, route, controls), is_finite = solution.plan, np.isfinite(theta).all()
    if not (prepared := solution.prepared.unmeasured and solution.prepared.unmeasured.measured):
        return np.nan, Saved.of_changed_data(theta.shape[1])
    controls = Controls(theta0=theta if is_finite else None, tol=0, max_steps=0, dtype=controls.dtype)
    plan, prepared = Plan(spec, measuring_route(route, spec), controls), prepared._replace(pool=None, validation=None)
    result = finalised(running.descend(prepared, plan).result, prepared, plan)
    evidence = _evidence(Solution(solution.source, plan, prepared, result._replace(theta=theta)), spec)
    return float(result.error) if is_finite else np.inf, evidence


@contextmanager
def opened(X: Any, y: Any, arguments: Mapping[str, Any]) -> Iterator[Job]:
    """Inside, this thread has gradfit's JAX settings, with the data's device as the default."""
    arguments = chosen(arguments)
    with own_settings():
        job = _job_across_hosts(X, y, arguments) if arguments.get("distributed") else _job(X, y, arguments)
        X = job.source.in_memory and job.source.in_memory.X
        home = min(X.devices(), key=lambda device: device.id) if isinstance(X, jax.Array) else cpu_device()
        with on_device(find_device(job.options.device) or home):
            yield job


def _job(X: Any, y: Any, arguments: Mapping[str, Any]) -> Job:
    options = Options.of(arguments)
    data, whole = _open(X, y, options, arguments), None
    if isinstance(data, Stream) and access(options).may_arrive:
        if not data.rereadable:
            refuse_one_pass(options)
    elif not isinstance(data, Rows):  # the first pass; a stream is kept for later ones
        whole = merged(compressed_parts(data, options.progress))
        data = data.in_schema(whole.schema) if isinstance(data, Stream) and data.rereadable else None
    if options.validation is not None:
        options = replace(options, validation=_open_validation(options))
    return Job(options, Source(data, whole, progress=options.progress), arguments)


def _job_across_hosts(X: Any, y: Any, arguments: Mapping[str, Any]) -> Job:
    share = None

    def parts() -> Iterator[Compressed]:
        nonlocal share
        data = _open(X, y, options := Options.of(arguments), arguments)
        yield from compressed_parts(data, options.progress)
        share = None if isinstance(data, Compressed) else data

    whole, options = from_every_host(X, parts(), arguments), Options.of(arguments)
    return Job(options, Source(share, whole, is_distributed=True, progress=options.progress), arguments)


def from_every_host(
    X: Any, parts: Iterator[Any], arguments: Mapping[str, Any], kind: type = Compressed, **of_a_path: Any
) -> Any:
    """The parts must be lazy, so that every kind of bad input reaches the other processes."""
    from gradfit.agreement import described
    from gradfit.data import hosts

    def checked() -> Iterator[Any]:
        options = Options.of(arguments)
        revisited, _, may_reread = access(options)
        if revisited and (of_a_path or not may_reread):
            raise ValueError("a distributed fit exchanges compressed data, so it takes no option that needs the rows")
        if options.validation is not None or options.resume is not None:
            raise ValueError("a distributed fit takes neither validation nor resume")
        with suppress(EmptyTableError):  # a process may bring no rows
            yield from () if X is None else parts

    hosts.connect()
    return hosts.merged_across_hosts(checked(), kind, partial(described, arguments, of_a_path))


def _open(X: Any, y: Any, options: Options, arguments: Mapping[str, Any]) -> Any:
    refuse_tracers(X, y, *arguments.values())
    how = access(options)
    if isinstance(X, Synthetic) and not how.revisited:  # before any row is made
        check_factor_size(X.rows, X.features)
    return as_given(X, y, options).open(*how)


def as_given(X: Any, y: Any, options: Options) -> Given:
    columns = {name: getattr(options, name) for name in ("weights", "target", "features", "missing", "intercept")}
    return Given(X, y, **columns, device=find_device(options.device), reading=Reading.of(vars(options)))


def _open_validation(options: Options) -> Rows | Compressed:
    """A tuple is X and y, and perhaps weights. Anything else holds its own targets, in the columns of the fit."""
    parts = options.validation
    rows = Given(*parts) if isinstance(parts, tuple) and len(parts) in (2, 3) else Given(parts)
    rows = replace(rows, missing=options.missing, intercept=options.intercept)
    if rows.is_table:
        target = options.target if rows.y is None else None
        rows = replace(
            rows, features=options.features, target=target, reading=Reading.of(vars(options))._replace(lines=None)
        )
        if rows.weights is None and np.isscalar(options.weights):
            rows = replace(rows, weights=options.weights)
    try:
        data = rows.open(revisited=not options.is_squared)
        return merged(data.compressed_parts(options.progress)) if isinstance(data, Stream) else data
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None
