"""One method's measurements, gathered seed by seed."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradfit.model import Model
from gradfit.option_checks import DIRECT
from gradfit.options import Options
from gradfit.studies.compare.memory import peak_bytes
from gradfit.studies.compare.placing import Placed
from gradfit.studies.compare.results import Form, Timing, Trace, Trial
from gradfit.studies.compare.runs import Reference, Run, timed_run, trace, watched_fit
from gradfit.studies.rates import known_rate


@dataclass
class Contestant:
    name: str
    options: dict[str, Any]
    repeats: int
    time_limit: float | None
    compile_seconds: float = math.nan
    memory: int = 0
    precondition: str | None = None
    trials: list[Trial] = field(default_factory=list)

    def time(self, data: Placed, seed: int | None) -> list[Run]:
        """The warm runs. One that diverges or is cut off is not repeated."""
        options = self._seeded(seed)
        first = None if self.trials else timed_run(data, options, self.time_limit)
        runs: list[Run] = []
        for _ in range(self.repeats):
            runs.append(timed_run(data, options, self.time_limit))
            if runs[-1].model is None:
                break
        if first and not runs[-1].has_diverged:
            self.compile_seconds = _compile_seconds(first, min(runs, key=lambda run: run.seconds))
            # Memory doesn't grow with the steps, so a run that is too long needn't take any.
            self.memory = peak_bytes(lambda: timed_run(data, options, 0 if runs[-1].is_cut_off else self.time_limit))
        return runs

    def form(self, data: Placed, run: Run) -> Form:
        if self.options.get("method") in DIRECT:
            return "direct"
        model = self._model(data, run)
        return "compressed" if model and model.is_compressed else "all rows"

    def record(self, data: Placed, seed: int | None, runs: list[Run], reference: Reference) -> None:
        last, options = runs[-1], Options.of(self.options)
        if last.has_diverged:
            runs, path = [], Trace(*np.empty((len(Trace._fields), 0)))
        else:
            typical = last if last.is_cut_off else sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
            path = trace(data, self._seeded(seed), typical, reference)
        model = self._model(data, last)
        self.precondition = model.precondition if model else self.options.get("precondition")
        trial = Trial(
            seed=seed,
            form=self.form(data, last._replace(model=model)),
            seconds=[run.seconds for run in runs],
            steps=0 if last.has_diverged else int(path.steps[-1]),
            error=math.nan if last.has_diverged else float(path.error[-1]),
            status=last.model.status if last.model else "time_limit" if last.is_cut_off else "diverged",
            tol=float(options.tolerance()),
            known_rate=known_rate(model) if model else math.nan,
            trace=path,
        )
        self.trials.append(trial)

    def timing(self) -> Timing:
        return Timing(self.name, self.compile_seconds, self.memory, self.trials, self.precondition)

    def _seeded(self, seed: int | None) -> dict[str, Any]:
        return self.options if seed is None else {**self.options, "seed": seed}

    def _model(self, data: Placed, run: Run) -> Model | None:
        """Where the run left none, one of no steps tells the form and the curvature as well."""
        return run.model or watched_fit(data, {**self.options, "max_steps": 0}, None)


def _compile_seconds(first: Run, warm: Run) -> float:
    if first.is_cut_off and warm.clock:  # they did the same work only as far as step 0
        return max(first.clock[0] - warm.clock[0], 0)
    return max(first.seconds - warm.seconds, 0)
