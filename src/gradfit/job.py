"""From a call's arguments to checked options and opened data, and from a result back to a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from gradfit.core.arrays import as_step
from gradfit.core.checkpoint import Checkpoint
from gradfit.core.history import joined
from gradfit.core.jax_settings import own_settings
from gradfit.core.objective import Place
from gradfit.core.preconditioner import Precondition
from gradfit.core.result import Result
from gradfit.data.compressed import Compressed
from gradfit.data.devices import cpu_device, find_device, on_device
from gradfit.data.rows import Rows, refuse_tracers
from gradfit.data.schema import Omissions
from gradfit.data.sources import Data, Source, compressed_parts, merged
from gradfit.data.streams import Stream
from gradfit.data.synthetic_data import Synthetic
from gradfit.data.tables.reading import Reading
from gradfit.errors import EmptyTableError
from gradfit.limits import check_factor_size
from gradfit.model import Model
from gradfit.model.evidence import Evidence, Saved
from gradfit.model.fitted import when_asked
from gradfit.options import Options, chosen
from gradfit.solve import running
from gradfit.solve.driver import Run
from gradfit.solve.held_out import Validation, with_validation
from gradfit.solve.plan import Plan, is_refined, plans, suits_passes
from gradfit.solve.prepare import Prepared, is_singular, outline, precondition_used, prepare, shape_of
from gradfit.solve.unmeasured import Unmeasured


@dataclass(frozen=True)
class Job:
    options: Options
    data: Rows | Compressed | Stream  # a stream has been compressed by now, unless batches run as it arrives
    rows: Rows | Stream | None  # None unless they can be read again
    arguments: Mapping[str, Any]
    validation: Validation = None
    share: Rows | Stream | None = None  # this process's rows, in a distributed fit
    descended: Result | None = None  # the loop's, where a path has run it already

    def is_final(self, result: Result) -> bool:
        """Whether no dearer plan should be tried. Only the default tries several."""
        has_no_steps_left = result.status.name == "max_steps" and self.options.max_steps is not None
        return not is_refined(self.options) or result.status.name == "converged" or has_no_steps_left

    @property
    def own_arguments(self) -> dict[str, Any]:
        """For a later call to resume with. The validation rows may have come from an iterator."""
        return chosen({**self.arguments, "resume": None, "validation": self.validation})

    @property
    def takes_passes(self) -> bool:
        return not isinstance(self.data, Stream) and suits_passes(shape_of(self.data, self.options), self.options)

    def prepared(self) -> Iterator[tuple[Plan, Prepared]]:
        """Each plan that suits the data, the cheapest first."""
        assert not isinstance(self.data, Stream)
        for plan in plans(shape_of(self.data, self.options), self.options):
            if (prepared := prepare(self.data, plan, self.options)) is not None:
                yield plan, with_validation(prepared, self.validation, self.data.schema, self.options)

    def model(self, run: Run, prepared: Prepared) -> Model:
        options, result = self.options, run.result
        data = prepared.unmeasured.tally if prepared.unmeasured else self.data
        data = prepared.compressed if isinstance(data, Stream) else data  # type: ignore[assignment]
        assert isinstance(data, Rows | Compressed)
        evidence = Evidence(
            theta=np.array(result.theta, np.float64),
            has_intercept=bool(options.intercept),
            caveat=self._caveat(result),
            data=self.rows.copy() if isinstance(self.rows, Rows) and self.rows.is_small else self.rows,
            compressed=prepared.compressed,
            preconditioner=prepared.preconditioner,
            fingerprint=prepared.fingerprint,
            precondition=self._precondition(prepared),
        )
        late = prepared.unmeasured and cache(partial(self._measured, evidence.theta, prepared.unmeasured))
        result = result.squeezed()
        history = result.history
        if history is not None and options.resume and (earlier := options.resume.history) is not None:
            history = (
                joined(earlier, history) if (earlier.validation is None) == (history.validation is None) else history
            )
        checkpoint = Checkpoint(
            arguments=self.own_arguments,
            theta=evidence.theta,
            steps=int(result.steps),
            history=history,
            penalty=prepared.penalty,
            outline=outline(prepared),
            state=None if run.state is None or is_refined(options) else run.state._replace(history=None),
            place=run.place if isinstance(self.data, Stream) else _epoch_start(run, prepared, options),
        )
        return Model(
            theta=np.array(result.theta, options.float_type),
            cost=float(result.cost),
            steps=int(result.steps),
            status=result.status.name,
            method=self._method_name(prepared),
            precondition=None if options.is_direct else precondition_used(prepared, options),
            error=when_asked(lambda: late()[0]) if late else float(result.error),
            rows=data.used if isinstance(data, Rows) else data.rows,
            has_intercept=bool(options.intercept),
            history=history,
            omissions=data.omissions + Omissions(columns=data.schema.single_levels if data.schema else {}),
            schema=data.schema,
            evidence=when_asked(lambda: late()[1]) if late else evidence,
            learning_rate=None if result.learning_rate is None else float(result.learning_rate),
            momentum=None if result.momentum is None else float(result.momentum),
            is_compressed=prepared.compressed is not None and not options.needs_rows,
            batch_size=prepared.pool and options.sampler.extent(len(prepared.pool.y)).batch_size,
            best_step=None if result.best_step is None else int(result.best_step),
            scale=None if result.scale is None else np.asarray(result.scale).tolist(),
            checkpoint=checkpoint,
        )

    @own_settings()
    def _measured(self, theta: np.ndarray, unmeasured: Unmeasured) -> tuple[float, Evidence | Saved]:
        """The error and the evidence, from a run of no steps that starts at this theta."""
        if unmeasured.measured is None:
            return np.nan, Saved.of_changed_data(theta.shape[1])
        prepared, is_finite = unmeasured.measured._replace(pool=None), np.isfinite(theta).all()
        options = replace(
            Options.of({name: self.arguments.get(name) for name in ("intercept", "loss", "l2", "compress", "dtype")}),
            method="cg" if self.options.is_squared else "lbfgs",  # these need no curvature
            precondition="none",
            theta0=theta if is_finite else None,
            tol=0,
            max_steps=0,
        )
        model = replace(self, options=options).model(running.run(prepared, options), prepared)
        assert isinstance(model.evidence, Evidence)
        return model.error if is_finite else np.inf, replace(model.evidence, theta=theta)

    def _caveat(self, result: Result) -> str | None:
        """Why there are no standard errors."""
        if not self.options.is_squared:
            return "they hold only for the squared loss"
        if self.options.bounds is not None:
            return "bounds restrict the estimates"
        if self.options.has_ridge or self.options.has_kinks:
            return "a penalty biases the estimates"
        if result.best_step is not None:
            return "stopping early biases the estimates"
        return None if result.status.name == "converged" else "the fit did not converge"

    def _precondition(self, prepared: Prepared) -> Precondition | None:
        options, has_factor = self.options, prepared.compressed is not None
        if options.is_direct or not options.is_squared or (not has_factor and is_singular(prepared.preconditioner)):
            return None
        return options.chosen_precondition(has_factor)

    def _method_name(self, prepared: Prepared) -> str:
        options, has_factor = self.options, prepared.compressed is not None
        if options.is_direct:
            return "normal" if prepared.preconditioner.rounding else "qr"
        name = options.chosen_method(has_factor)
        if name == "interior point":
            return name
        if self.takes_passes:
            return "newton"
        if options.has_kinks:
            return name if name.startswith("proximal") else f"proximal {name}"
        if options.corrects_batches:
            name = "svrg" if name in ("gd", "sgd", "svrg") else f"{name} svrg"
        if options.average:
            name = f"averaged {name}"
        if options.method != "auto":
            return name
        prefix = {"whiten": "whitened ", "scale": "scaled ", "none": ""}[options.chosen_precondition(has_factor)]
        return prefix + name


@contextmanager
def opened(X: Any, y: Any, arguments: Mapping[str, Any]) -> Iterator[Job]:
    """Inside, this thread has gradfit's JAX settings, with the data's device as the default."""
    arguments = chosen(arguments)
    with own_settings():
        job = _job_across_hosts(X, y, arguments) if arguments.get("distributed") else _job(X, y, arguments)
        with on_device(find_device(job.options.device) or _home(job.data)):
            yield job


def _job(X: Any, y: Any, arguments: Mapping[str, Any]) -> Job:
    options = Options.of(arguments)
    data = _open(X, y, options, arguments)
    job = Job(options, data, data if isinstance(data, Rows) else None, arguments, _open_validation(options))
    if isinstance(data, Rows) or options.is_batched:
        return job
    compressed = merged(compressed_parts(data, options.progress))
    rows = data.in_schema(compressed.schema) if isinstance(data, Stream) and data.rereadable else None
    return replace(job, data=compressed, rows=rows)


def _job_across_hosts(X: Any, y: Any, arguments: Mapping[str, Any]) -> Job:
    from gradfit.data import hosts

    opened_share: list[Rows | Stream | None] = []

    def parts() -> Iterator[Compressed]:  # lazy, so that every kind of bad input reaches the other processes
        options = Options.of(arguments)
        hosts.refuse_unshared(options, options.may_take_passes)
        with suppress(EmptyTableError):  # a process may bring no rows
            if X is not None:
                data = _open(X, y, options, arguments)
                yield from compressed_parts(data, options.progress)
                opened_share.append(None if isinstance(data, Compressed) else data)

    hosts.connect()
    total = hosts.merged_across_hosts(parts(), arguments)
    return Job(Options.of(arguments), total, rows=None, arguments=arguments, share=next(iter(opened_share), None))


def _open(X: Any, y: Any, options: Options, arguments: Mapping[str, Any]) -> Data:
    refuse_tracers(X, y, *arguments.values())
    if isinstance(X, Synthetic) and not options.needs_rows:  # before any row is made
        check_factor_size(X.rows, X.features)
    return open_data(X, y, options, options.needs_rows, may_stream=True)


def open_data(X: Any, y: Any, options: Options, revisited: bool, may_stream: bool = False) -> Data:
    source = Source(
        X,
        y,
        weights=options.weights,
        target=options.target,
        features=options.features,
        missing=options.missing,
        device=find_device(options.device),
        intercept=bool(options.intercept),
        reading=Reading.of(vars(options)),
    )
    return source.open(revisited, may_stream and options.may_run_as_rows_arrive, may_stream and options.may_take_passes)


def _open_validation(options: Options) -> Validation:
    """A tuple is X and y, and perhaps weights. Anything else holds its own targets, in the columns of the fit."""
    given = options.validation
    if given is None:
        return None
    source = Source(given, missing=options.missing, intercept=bool(options.intercept))
    if isinstance(given, tuple) and len(given) in (2, 3):
        source = replace(source, **dict(zip(("X", "y", "weights"), given, strict=False)))
    if source.is_table:
        target = options.target if source.y is None else None
        source = replace(source, features=options.features, target=target, reading=Reading.of(vars(options)))
        if source.weights is None and np.isscalar(options.weights):
            source = replace(source, weights=options.weights)
    try:
        data = source.open(revisited=not options.is_squared)
        return merged(data.compressed_parts(options.progress)) if isinstance(data, Stream) else data
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None


def _epoch_start(run: Run, prepared: Prepared, options: Options) -> Place:
    """Of the epoch that the run has come to."""
    length = options.steps_per_epoch(len(prepared.pool.y)) if prepared.pool else 1
    epochs = (int(run.result.steps) - int(run.place.step)) // length
    return Place(as_step(run.place.step + epochs * length), as_step(run.place.epoch + epochs))


def _home(data: Data) -> Any:
    if isinstance(data, Rows) and isinstance(data.X, jax.Array):
        return min(data.X.devices(), key=lambda device: device.id)
    return cpu_device()
