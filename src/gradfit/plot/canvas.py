"""What the figures share: their look, legends and captions, bands over seeds, and a style for each run."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from matplotlib import cm, colors, figure, lines
from matplotlib.axes import Axes
from matplotlib.text import Text
from numpy.typing import ArrayLike

from gradfit.linalg import Array
from gradfit.model import Model
from gradfit.studies.sweep import Sweep
from gradfit.support.output import printable

# Okabe and Ito's seven, which colour-blind readers can tell apart, and three of Paul Tol's.
_OKABE_ITO = BLUE, RED, *_ = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
PALETTE, MARKERS = (*_OKABE_ITO, "#882255", "#999933", "#999999"), "os^DvP<>*h"
Models = Model | Sequence[Model] | Mapping[Any, Model]
Measure: TypeAlias = Literal["error", "cost", "excess_risk"]
MEASURES = {"error": "relative error in θ", "cost": "cost above the minimum", "excess_risk": "excess risk"}
Style: TypeAlias = dict[str, Any]  # keywords for matplotlib
Entry: TypeAlias = tuple[str, Style]  # of a legend
LITERAL: Style = {"parse_math": False, "usetex": False}  # so that no `$` in users' words starts mathematics
_NOTE: Style = {"fontsize": "x-small", "color": "0.3", **LITERAL}
_THEORY: Style = {"linestyle": ":", "linewidth": 1.3}
_CAPTION_CHARACTERS = 17  # to an inch
_LABEL_LENGTH = 44  # characters that fit along an axis
_LEGEND_ROWS = 16  # that fit beside the axes
_LINEAR_STEPS = 30  # past this, the early steps, where the cost falls most, need a logarithmic axis
_LOG_RATIO = 20  # rates that span more than this get a logarithmic colour bar
BAND_NOTE = "medians, with the middle half shaded"


class Figure(figure.Figure):
    def __init__(self, width: float = 6.0, height: float = 3.8) -> None:
        super().__init__((width, height), dpi=150, layout="constrained")

    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been started."""
        self.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        return buffer.getvalue()


def plain(text: Text, value: object) -> None:
    """Set users' words so that no `$` starts mathematics, and no length squeezes the axes away."""
    words = printable(str(value))
    if len(words) > _LABEL_LENGTH:
        words = f"{words[:24]}…{words[-19:]}"
    text.set(text=words, **LITERAL)


def finish(ax: Any, *labels: str, notes: Sequence[str]) -> Figure:
    for axis, label in zip((ax.xaxis, ax.yaxis), labels, strict=False):
        plain(axis.label, label)
    ax.set_title(_joined(notes), loc="right", **_NOTE)
    ax.spines[["top", "right"]].set_visible(False)
    return ax.figure.figure  # the root, for axes in a subfigure


def _joined(notes: Sequence[str]) -> str:
    return printable("; ".join(filter(None, notes)))


def legend(ax: Axes, entries: Sequence[Entry], **place: Any) -> None:
    """From labels and line styles. Beside the axes unless placed."""
    place = place or {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "ncols": math.ceil(len(entries) / _LEGEND_ROWS)}
    handles = [lines.Line2D([], [], **style) for _, style in entries]
    made = ax.legend(
        handles, [" "] * len(handles), **{"edgecolor": "none", "fontsize": "small", "handlelength": 2.6, **place}
    )
    for text, (label, _) in zip(made.get_texts(), entries, strict=True):
        plain(text, label)


class Chart:
    """Axes with a legend and a caption. On the user's own axes the legend lies inside, so that it takes no room."""

    def __init__(self, ax: Axes | None) -> None:
        self.ax = ax or Figure(6.6, 4.2).subplots()
        self.legend_place: Style = {"loc": "best", "fontsize": "x-small", "labelspacing": 0.3} if ax else {}
        self.entries: list[Entry] = []
        self.theory_entry: list[Entry] = []

    def draw_theory(self, x: ArrayLike, y: ArrayLike, color: Any) -> None:
        """Call it last. The frame stays that of the measurements, since a bound may lie far from them."""
        if np.isfinite(y).any():
            self.ax.set_ylim(self.ax.get_ylim())
            self.ax.plot(x, y, color=color, **_THEORY)
            self.theory_entry = [("theory", {"color": "0.3", **_THEORY})]

    def finish(self, xlabel: str, ylabel: str, conditions: Sequence[str]) -> Figure:
        legend(self.ax, self.entries + self.theory_entry, **self.legend_place)
        inches = self.ax.bbox.width / self.ax.figure.dpi
        words = textwrap.fill(_joined(conditions), max(int(_CAPTION_CHARACTERS * inches), 20))
        below_the_label = ("axes fraction", self.ax.xaxis.label)
        self.ax.annotate(
            words, (0, 0), (0, -6), xycoords=below_the_label, textcoords="offset points", va="top", **_NOTE
        )
        return finish(self.ax, xlabel, ylabel, notes=[])


def widen_early_steps(ax: Axes, last_step: float) -> None:
    """For a curve that levels off."""
    if last_step > _LINEAR_STEPS:
        ax.set_xscale("symlog", linthresh=1, linscale=0.4)
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.autoscale(axis="x")


def known_fall(measure: Measure, rate: float, steps: Array, start: float) -> np.ndarray:
    """The error falls as ρᵏ and the cost as its square. The excess risk levels off, so it has no such line."""
    power = {"error": 1, "cost": 2, "excess_risk": math.nan}[measure]
    return start * rate ** (power * np.asarray(steps)) if 0 < rate < 1 else np.full(len(steps), math.nan)


def blew_up(model: Model) -> bool:
    return model.status == "diverged"


def ending(model: Model) -> str:
    has_no_tol = model.checkpoint and model.checkpoint.arguments.get("tol") == 0
    return "" if model.converged or (has_no_tol and model.status == "max_steps") else f": {model.status}"


def _label(name: Any, model: Model) -> str:
    """With any preconditioning that the method's name doesn't tell, and any status but the one that was asked for."""
    way = {"scale": "scaled", "whiten": "whitened", "centre": "centred"}.get(model.precondition or "", "")
    is_told = way in model.method or model.method.endswith(("newton", "interior point"))
    return f"{name}{'' if is_told else f', {way}'}{ending(model)}"


class Runs:
    """One or more descents, each with a line style."""

    def __init__(self, given: Models) -> None:
        self.given = given = [given] if isinstance(given, Model) else given
        self.models = list(given.values() if isinstance(given, Mapping) else given)
        if not self.models or not all(isinstance(model, Model) for model in self.models):
            raise ValueError("models must be a Model, or a sequence or a dictionary of one or more")
        self.paths = [model.history for model in self.models if model.history]
        if len(self.paths) < len(given):
            raise ValueError("this plot needs the path: pass history=True to fit, with a method that descends")
        values = given.learning_rates if isinstance(given, Sweep) else np.arange(1, len(given) + 1)
        is_log = isinstance(given, Sweep) and max(values) > _LOG_RATIO * min(values)
        self.shades = cm.ScalarMappable((colors.LogNorm if is_log else colors.Normalize)(), "viridis")
        self.is_many = len(values) > len(_OKABE_ITO if isinstance(given, Sweep) else PALETTE)
        self.colors: list[Any] = list(self.shades.to_rgba(values) if self.is_many else PALETTE)
        seeds = len(given.seeds) if isinstance(given, Sweep) else 1  # a sweep's runs at one rate share its colour
        self.styles: list[Style] = [
            {"color": self.colors[at // seeds % len(values)], "linestyle": "--" if blew_up(model) else "-"}
            for at, model in enumerate(self.models)
        ]

    def explain(self, ax: Any, more: Sequence[Entry] = (), **place: Any) -> None:
        """A legend for a few runs, and a colour bar for many."""
        given = self.given
        if self.is_many and not isinstance(given, Mapping):
            self.add_color_bar(ax)
        elif more or len(given) > 1 or not isinstance(given, list):
            names = [f"{model.method} ({at + 1})" for at, model in enumerate(self.models)]
            names = [f"rate {model.learning_rate:.4g}" for model in given] if isinstance(given, Sweep) else names
            labels = map(_label, given if isinstance(given, Mapping) else names, self.models)
            entries = zip(labels, self.styles, strict=True)
            legend(ax, [*(dict(entries).items() if isinstance(given, Sweep) else entries), *more], **place)

    def add_color_bar(self, ax: Any) -> None:
        bar = ax.figure.colorbar(self.shades, ax=ax, format="%g", pad=0.12 if ax.name == "3d" else 0.03)
        bar.set_label("learning rate" if isinstance(self.given, Sweep) else "run")


def quartiles(values: ArrayLike) -> np.ndarray:
    """The lower one, the median and the upper one, over the first axis."""
    return np.quantile(np.asarray(values, float), [0.25, 0.5, 0.75], axis=0)


def draw_band(ax: Axes, x: ArrayLike, three_quartiles: np.ndarray, style: Style) -> None:
    """`x` may have three quartiles too. The band then reaches from the early and low to the late and high."""
    (early, middle, late), (lower, median, upper) = np.broadcast_arrays(np.asarray(x), three_quartiles)
    ax.plot(middle, median, **style)
    outline = np.append(early, late[::-1]), np.append(lower, upper[::-1])
    width = 0 if len(median) > 1 else 4  # a single point's band has no area
    ax.fill(*(side[np.isfinite(outline[1])] for side in outline), color=style["color"], alpha=0.2, linewidth=width)
