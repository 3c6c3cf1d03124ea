"""Many fits at once, and checks of derivatives. This file has the types of the options that they pass on to `fit`."""

from typing import TypedDict

from numpy.typing import ArrayLike

from gradfit.core.losses import LossFunction, LossName
from gradfit.core.methods import Optimizer, Schedule
from gradfit.core.task import StopName
from gradfit.data.devices import Device
from gradfit.data.given import Columns, Missing, ValidationLike
from gradfit.data.tables import DecimalMark, Lines
from gradfit.linalg.preconditioner import PreconditionName
from gradfit.methods.batches import CountName, SamplingName
from gradfit.model import Model
from gradfit.options import MethodName
from gradfit.solve import Theta0
from gradfit.spec import Bounds, PerSlope
from gradfit.support.checks import Precision, Seed


class FitOptions(TypedDict, total=False):
    intercept: bool
    weights: ArrayLike | None
    l1: PerSlope
    l2: PerSlope
    bounds: Bounds | None
    standardize: bool | None
    loss: LossName | LossFunction
    method: MethodName | Optimizer
    learning_rate: Schedule | None
    momentum: Schedule | None
    precondition: PreconditionName | None
    batch_size: int | None
    count: CountName
    sampling: SamplingName
    average: bool | int
    compress: bool
    theta0: Theta0 | None
    seed: Seed
    resume: Model | None
    validation: ValidationLike | None
    stop: StopName
    tol: float | None
    max_steps: int | None
    history: bool | int
    progress: bool | None
    target: Columns | None
    features: Columns | None
    missing: Missing | None
    categorical: Columns | None
    exclude: Columns | None
    na: Columns | None
    encoding: str | None
    sheet: str | int | None
    lines: Lines | None
    decimal: DecimalMark | None
    device: Device | None
    dtype: Precision
    distributed: bool
