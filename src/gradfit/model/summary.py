"""The regression table: its tests and intervals, and how it reads in a terminal, in a notebook and as JSON."""

import csv
import html
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from gradfit.data.blocks import by_block
from gradfit.data.rows import Rows
from gradfit.linalg import column_norms
from gradfit.model.fitted import Fitted
from gradfit.model.storage import for_json
from gradfit.support.checks import check_choice
from gradfit.support.output import aligned, counted, for_a_spreadsheet, number, printable, replacing

RobustKind: TypeAlias = Literal["HC0", "HC1", "HC2", "HC3"]

_OF_EACH_TERM = ("stderr", "t", "p", "lower", "upper")
_OF_EACH_TARGET = ("r_squared", "adjusted_r_squared", "residual_sd", "f", "f_p")
_COLUMNS = ["target", "term", "estimate", *_OF_EACH_TERM]
_MANY_DROPPED = 0.1  # of the rows
_BLAMED_COLUMNS = 5
_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}  # MacKinnon and White (1985)


@dataclass(frozen=True, repr=False)
class Summary:
    """Arrays are shaped as the model's `theta`, scalars as its `intercept`. NaN marks what doesn't apply."""

    model: Fitted
    level: float
    robust: bool | RobustKind  # as asked for: True is "HC1"
    stderr: np.ndarray
    t: np.ndarray
    p: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    r_squared: Any
    adjusted_r_squared: Any
    residual_sd: Any
    f: Any
    f_p: Any
    freedom: tuple[int, int]  # of the slopes and of the residuals
    notes: list[str]

    def __repr__(self) -> str:
        blocks = [
            "\n".join([printable(title), "", aligned(table), "", *lines]).rstrip()
            for title, table, lines in self._sections()
        ]
        return (
            "\n\n".join([*map(printable, self._alerts()), *blocks]) + "\n" + "\n".join(map(printable, self._footer()))
        )

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

        parts = [f"<div><b>{_escaped(line)}</b></div>" for line in self._alerts()]
        for title, (header, *body), lines in self._sections():
            rows = row(header, "th") + "".join(row(cells, "td") for cells in body)
            parts.append(f"<table><caption>{_escaped(title)}</caption>{rows}</table>")
            parts.extend(f"<div>{_escaped(line)}</div>" for line in lines)
        parts.extend(f"<div>{_escaped(line)}</div>" for line in self._footer())
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for NaN. Several targets give a list for each number."""
        model = self.model

        def by_name(values: np.ndarray) -> dict[str, Any]:
            return dict(zip(["intercept", *model.names], for_json(values), strict=True))

        of_the_run = ("rows", "rows_dropped", "converged", "status", "method", "steps", "best_step", "scale")
        return {
            "target": model.targets[0] if model.theta.ndim == 1 else model.targets,
            "intercept": for_json(model.intercept),
            "coef": dict(zip(model.names, for_json(model.coef), strict=True)),
            **{name: by_name(getattr(self, name)) for name in _OF_EACH_TERM},
            **{name: for_json(getattr(self, name)) for name in _OF_EACH_TARGET},
            "level": self.level,
            "robust": self.robust,
            **{name: getattr(model, name) for name in of_the_run},
            "cost": for_json(model.cost),
            "error": for_json(model.error),
            "columns_dropped": dict(model.omissions.columns),
            "notes": self.notes,
        }

    def to_frame(self) -> Any:
        """The table as a pandas frame, with a row for each target and term."""
        import pandas as pd

        return pd.DataFrame(self._rows(), columns=_COLUMNS)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """The same, written whole or not at all. A name that a spreadsheet would run gets an apostrophe before it."""
        with replacing(path) as file:
            rows = (
                [*map(for_a_spreadsheet, row[:2]), *("" if np.isnan(x) else x for x in row[2:])] for row in self._rows()
            )
            csv.writer(file, lineterminator="\n").writerows([_COLUMNS, *rows])

    def _rows(self) -> list[list[Any]]:
        return [[target, *row] for at, target in enumerate(self.model.targets) for row in self._terms(at)]

    def _terms(self, target: int) -> list[list[Any]]:
        """Each one's name and numbers."""
        model, columns = self.model, (self.model.theta, self.stderr, self.t, self.p, self.lower, self.upper)
        values = np.stack([np.reshape(column, (len(model.theta), -1))[:, target] for column in columns], axis=1)
        rows = [[name, *numbers] for name, numbers in zip(["intercept", *model.names], values.tolist(), strict=True)]
        return rows if model.has_intercept else rows[1:]

    def _alerts(self) -> list[str]:
        dropped, cells = self.model.rows_dropped, Counter(self.model.omissions.cells)
        share = dropped / (dropped + self.model.rows)
        if share <= _MANY_DROPPED:
            return []
        blamed = ", ".join(f"{name!r} ({count:,})" for name, count in cells.most_common(_BLAMED_COLUMNS))
        return [f"Missing cells cost {share:.0%} of the rows, most of all in {blamed}."]

    def _sections(self) -> list[tuple[str, list[list[str]], list[str]]]:
        model, sections = self.model, []
        tail = 50 * (1 - self.level)  # the percentage beyond each end of an interval
        kind = "robust" if self.robust is True else self.robust or "std."
        header = ["", "estimate", f"{kind} error", "t", "p", f"{tail:g}%", f"{100 - tail:g}%"]
        for index, target in enumerate(model.targets):
            table = [header] + [
                [name, number(theta, 7), number(stderr, 4), number(t, 4), _p(p), number(lower, 5), number(upper, 5)]
                for name, theta, stderr, t, p, lower, upper in self._terms(index)
            ]
            r_squared, adjusted, deviation, f, f_p = (np.ravel(getattr(self, name))[index] for name in _OF_EACH_TARGET)
            lines = [f"R² {number(r_squared, 6)}" + ("" if model.has_intercept else " (uncentred)")]
            if np.isnan(deviation):
                table = [cells[:2] for cells in table]
            else:
                lines[0] += f", adjusted {number(adjusted, 6)}"
                lines.append(f"Residual deviation {number(deviation, 5)} on {self.freedom[1]:,} degrees of freedom")
                lines.append(f"F({self.freedom[0]}, {self.freedom[1]}) = {number(f, 5)}, p {_p(f_p)}")
            sections.append((f"{target}, fitted on {model.rows:,} rows", table, lines))
        return sections

    def _footer(self) -> list[str]:
        model = self.model
        ending = f"{model.status} after {counted(model.steps, 'step')}"
        if model.best_step is not None:
            ending = f"the least validation cost was at step {model.best_step:,} of {model.steps:,}"
        scales = (
            [] if model.scale is None else [f"Scale {', '.join(number(each, 5) for each in np.ravel(model.scale))}"]
        )
        return [*scales, f"Method {model.method}: {ending}, estimated relative error {model.error:.0e}", *self.notes]


def _p(value: float) -> str:
    """Much smaller values underflow, and a p of 0 would be false."""
    return "<1e-300" if value < 1e-300 else number(value, 3)


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def standard_errors(model: Fitted) -> np.ndarray:
    """The classical ones, with a column for each target."""
    scales = model.evidence.uncertainty.scales
    if scales is None:
        return np.full((len(model.theta), model.theta[0].size), np.nan)
    return scales[:, None] * (model.evidence.quality.mean_square / _residual_freedom(model)) ** 0.5


def prediction_margin(model: Fitted, X: Any, level: float) -> np.ndarray:
    """Half the width of each row's prediction interval, with a column for each target."""
    caveat, _, weight, scales, root = model.evidence.uncertainty
    if scales is not None and np.isnan(scales).any():
        caveat = "some columns are collinear"
    if caveat or root is None:
        raise ValueError(f"there are no prediction intervals: {caveat or 'the model was too wide to save them'}")
    parts = by_block(Rows(X, X), _leverages, root) if isinstance(X, jax.Array) else [_leverages(X, X, None, root)]
    leverage, freedom = np.concatenate(parts), _residual_freedom(model)
    variance = (weight + leverage) * model.evidence.quality.mean_square / freedom
    return _t_quantile(level, freedom) * variance**0.5


def _leverages(X: Any, y: Any, weights: None, root: np.ndarray) -> Any:
    return ((root[0] + X @ root[1:]) ** 2).sum(axis=1, keepdims=True)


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
        stderr, wald = _robust(model, stderr, robust if isinstance(robust, str) else "HC1", slopes)
    if uncertainty.scales is None:
        notes.append(f"No standard errors or tests: {uncertainty.caveat}.")
    elif np.isnan(uncertainty.scales).any():
        names = ", ".join(np.array(["intercept", *model.names], object)[np.isnan(uncertainty.scales)])
        notes.append(f"No standard errors for {names}: collinear or constant columns leave them undetermined.")
    with np.errstate(all="ignore"):
        usable = np.nan if uncertainty.caveat else float(freedom)
        t, margin = theta / stderr, _t_quantile(level, usable) * stderr
        f = (quality.r_squared / (1 - quality.r_squared) * usable if wald is None else wald) / slopes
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
