"""Figures of a fit and its descent. They need no display, and leave pyplot and its settings alone."""

from gradfit.plot.benchmarks import conditioning, progress, scaling
from gradfit.plot.bowl import contours, surface
from gradfit.plot.curves import bands, convergence, grid, sweep
from gradfit.plot.panels import animate, overview, path, verify
from gradfit.plot.points import fit, residuals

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
