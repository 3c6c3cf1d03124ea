"""The tests and intervals of the regression table."""

import numpy as np

from gradfit.core.arrays import column_norms
from gradfit.core.checks import check_choice
from gradfit.model.fitted import Fitted
from gradfit.model.summary import RobustKind, Summary

_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}  # MacKinnon and White (1985)


def standard_errors(model: Fitted) -> np.ndarray:
    """The classical ones, with a column for each target."""
    scales = model.evidence.uncertainty.scales
    if scales is None:
        return np.full((len(model.theta), model.theta[0].size), np.nan)
    return scales[:, None] * (model.evidence.quality.mean_square / _residual_freedom(model)) ** 0.5


def prediction_margin(model: Fitted, X: np.ndarray, level: float) -> np.ndarray:
    """Half the width of each row's prediction interval, with a column for each target."""
    caveat, _, weight, scales, root = model.evidence.uncertainty
    if scales is not None and np.isnan(scales).any():
        caveat = "some columns are collinear"
    if caveat or root is None:
        raise ValueError(f"there are no prediction intervals: {caveat or 'the model was too wide to save them'}")
    leverage, freedom = ((root[0] + X @ root[1:]) ** 2).sum(axis=1, keepdims=True), _residual_freedom(model)
    variance = (weight + leverage) * model.evidence.quality.mean_square / freedom
    return _t_quantile(level, freedom) * variance**0.5


def summarize(model: Fitted, robust: bool | RobustKind, level: float) -> Summary:
    from scipy.special import fdtrc, stdtr

    quality, uncertainty = model.evidence.quality, model.evidence.uncertainty
    stderr, constants = standard_errors(model), 1 if model.has_intercept else 0
    theta, notes = model.theta.reshape(stderr.shape), model.omissions.notes()
    if model.schema and (references := model.schema.reference_levels):
        notes.append(f"Reference levels: {', '.join(f'{name}={level}' for name, level in references.items())}.")
    slopes, freedom = max(uncertainty.rank - constants, 0), _residual_freedom(model)
    check_choice("robust", robust, (None, False, True, *_LEVERAGE_POWERS))
    wald = None
    if robust and uncertainty.caveat is None:
        stderr, wald = _robust(model, stderr, "HC1" if not isinstance(robust, str) else robust, slopes)
    if uncertainty.scales is None:
        notes.append(f"No standard errors or tests: {uncertainty.caveat}.")
    elif np.isnan(uncertainty.scales).any():
        names = ", ".join(np.array(["intercept", *model.names], object)[np.isnan(uncertainty.scales)])
        notes.append(f"No standard errors for {names}: collinear or constant columns leave them undetermined.")
    with np.errstate(all="ignore"):
        usable = np.nan if uncertainty.caveat else float(freedom)
        t, margin = theta / stderr, _t_quantile(level, usable) * stderr
        f = quality.r_squared / (1 - quality.r_squared) * usable / slopes
        if wald is not None:
            f = wald / slopes
        numbers = {
            "stderr": stderr,
            "t": t,
            "p": 2 * stdtr(usable, -abs(t)),
            "lower": theta - margin,
            "upper": theta + margin,
            "r_squared": quality.r_squared,
            "adjusted_r_squared": 1 - (1 - quality.r_squared) * (model.rows - constants) / usable,
            "residual_sd": np.sqrt(quality.mean_square * uncertainty.weight / usable),
            "f": f,
            "f_p": fdtrc(slopes, usable, f),
        }
    shaped = {name: values[..., 0][()] if model.theta.ndim == 1 else values for name, values in numbers.items()}
    kind: bool | RobustKind = robust if isinstance(robust, str) else True
    return Summary(
        model, level, robust=False if wald is None else kind, freedom=(slopes, freedom), notes=notes, **shaped
    )


def _residual_freedom(model: Fitted) -> int:
    return model.rows - model.evidence.uncertainty.rank


def _t_quantile(level: float, freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + level) / 2))


def _robust(model: Fitted, classical: np.ndarray, kind: str, slopes: int) -> tuple[np.ndarray, np.ndarray]:
    """The standard errors, and each target's Wald statistic."""
    stderr, wald = np.empty_like(classical), np.full(classical.shape[1], np.nan)
    theta, freedom = model.theta.reshape(classical.shape), _residual_freedom(model)
    inflation = (model.rows / freedom) ** 0.5 if kind == "HC1" else 1
    for target, root in enumerate(model.evidence.robust_roots(_LEVERAGE_POWERS[kind])):
        stderr[:, target] = inflation * column_norms(root.T)
        if slopes:
            wald[target] = _wald(theta[:, target], inflation * root, slopes)
    return np.where(np.isnan(classical), np.nan, stderr), wald


def _wald(theta: np.ndarray, root: np.ndarray, slopes: int) -> float:
    """The slopes' squared distance from zero under the covariance `root @ root.T`."""
    norms = column_norms(root[1:].T).clip(min=np.finfo(float).tiny)
    distance, _, rank, _ = np.linalg.lstsq(root[1:] / norms[:, None], theta[1:] / norms)
    return float(distance @ distance) if rank >= slopes else np.nan
