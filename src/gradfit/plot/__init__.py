"""Figures of a fit and its descent. They need no display, and leave pyplot and its settings alone."""

from gradfit.plot.benchmarks import conditioning, progress, scaling
from gradfit.plot.bowl import contours, surface
from gradfit.plot.curves import convergence
from gradfit.plot.derivatives import verify
from gradfit.plot.panels import animate, overview
from gradfit.plot.paths import path
from gradfit.plot.points import fit, residuals
from gradfit.plot.spread import bands
from gradfit.plot.sweeps import grid, sweep

__all__ = [
    "animate",
    "bands",
    "conditioning",
    "contours",
    "convergence",
    "fit",
    "grid",
    "overview",
    "path",
    "progress",
    "residuals",
    "scaling",
    "surface",
    "sweep",
    "verify",
]
