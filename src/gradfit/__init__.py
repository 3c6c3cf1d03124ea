"""Linear regression by gradient descent, on JAX."""

import importlib
from typing import TYPE_CHECKING

from gradfit.errors import ConvergenceWarning as ConvergenceWarning
from gradfit.errors import DivergenceError as DivergenceError
from gradfit.errors import RankWarning as RankWarning

if TYPE_CHECKING:  # a checker that saw `__getattr__` would accept any name
    from gradfit import plot as plot
    from gradfit import sklearn as sklearn
    from gradfit.core.history import History as History
    from gradfit.core.result import Result as Result
    from gradfit.core.result import Status as Status
    from gradfit.data.compressed import Compressed as Compressed
    from gradfit.data.given import compress as compress
    from gradfit.data.synthetic_data import Synthetic as Synthetic
    from gradfit.data.synthetic_data import synthetic as synthetic
    from gradfit.fitting import fit as fit
    from gradfit.model import Model as Model
    from gradfit.model import Prediction as Prediction
    from gradfit.model import Summary as Summary
    from gradfit.model import load as load
    from gradfit.spec import huber as huber
    from gradfit.spec import quantile as quantile
    from gradfit.studies.compare import compare as compare
    from gradfit.studies.compare.results import Comparison as Comparison
    from gradfit.studies.compare.results import Timing as Timing
    from gradfit.studies.path import Path as Path
    from gradfit.studies.path import path as path
    from gradfit.studies.sweep import Sweep as Sweep
    from gradfit.studies.sweep import sweep as sweep
    from gradfit.studies.verify import verify as verify
    from gradfit.studies.verify.report import Report as Report
    from gradfit.traced import cost as cost
    from gradfit.traced import descend as descend
    from gradfit.traced import hypothesis as hypothesis
else:
    # Names load on first use, so that `gradfit --help` doesn't wait for JAX.
    _EXPORTS = {
        "core.history": ["History"],
        "spec": ["huber", "quantile"],
        "core.result": ["Result", "Status"],
        "data.compressed": ["Compressed"],
        "data.given": ["compress"],
        "data.synthetic_data": ["Synthetic", "synthetic"],
        "fitting": ["fit"],
        "model": ["Model", "Prediction", "Summary", "load"],
        "traced": ["cost", "descend", "hypothesis"],
        "studies.compare": ["compare"],
        "studies.compare.results": ["Comparison", "Timing"],
        "studies.verify.report": ["Report"],
        "studies.path": ["Path", "path"],
        "studies.sweep": ["Sweep", "sweep"],
        "studies.verify": ["verify"],
    }
    _HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
    __all__ = ["ConvergenceWarning", "DivergenceError", "RankWarning", *_HOMES]

    def __getattr__(name: str) -> object:
        if name in ("plot", "sklearn"):
            return importlib.import_module(f"gradfit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'gradfit' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"gradfit.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "plot", "sklearn"]
