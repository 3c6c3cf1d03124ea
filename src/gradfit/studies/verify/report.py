"""What `verify` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradfit.model.storage import for_json
from gradfit.support.output import aligned, number, printable

_SHOWN_ENTRIES = 10  # of a failed check, unless the tables are asked for


class Check(NamedTuple):
    """One comparison. Each array is (points, entries)."""

    name: str
    values: np.ndarray
    expected: np.ndarray
    tolerance: np.ndarray
    entries: list[str]
    precision: str = "float64"  # that the values were worked out in

    @property
    def excess(self) -> np.ndarray:
        """The difference over the tolerance: above 1 is a mismatch, as is anything not finite."""
        with np.errstate(all="ignore"):
            excess = abs(self.values - self.expected) / self.tolerance
        is_finite = np.isfinite(self.values) & np.isfinite(self.tolerance)
        return np.where(is_finite, np.where(self.values == self.expected, 0, np.nan_to_num(excess, nan=np.inf)), np.inf)

    @property
    def ok(self) -> bool:
        return bool((self.excess <= 1).all())

    def failing(self, axis: int) -> np.ndarray:
        """Which entries fail at some point (axis 0), or which points fail in some entry (axis 1)."""
        return np.asarray((self.excess > 1).any(axis=axis))

    def worst(self, most: int | None = None) -> list[dict[str, Any]]:
        """Each entry at its worst point. With `most`, only the first that many that fail."""
        excess = self.excess
        chosen = np.arange(len(self.entries)) if most is None else np.flatnonzero(self.failing(axis=0))[:most]
        return [
            {
                "entry": self.entries[entry],
                "point": int(point),
                "value": float(self.values[point, entry]),
                "expected": float(self.expected[point, entry]),
                "tolerance": float(self.tolerance[point, entry]),
                "ok": bool(excess[point, entry] <= 1),
            }
            for entry, point in zip(chosen, excess.argmax(axis=0)[chosen], strict=True)
        ]

    def table(self, most: int | None = None) -> str:
        table = [["", "value", "expected", "difference", "tolerance", "point", ""]]
        for row in self.worst(most):
            entry, point, value, expected, tolerance, ok = row.values()
            numbers = [number(value, 9), number(expected, 9), f"{abs(value - expected):.1e}", f"{tolerance:.1e}"]
            table.append([entry, *numbers, str(point), "ok" if ok else "MISMATCH"])
        return f"{self.name}, in {self.precision}\n{aligned(table)}"


class Curves(NamedTuple):
    """Along one direction from one point, for each gradient by name. Errors are relative to the slope's size."""

    steps: np.ndarray
    difference_errors: dict[str, np.ndarray]  # |(J(θ + h·d) − J(θ − h·d)) / 2h − ∇J·d|
    taylor_remainders: dict[str, np.ndarray]  # |J(θ + h·d) − J(θ) − h·∇J·d|


@dataclass(frozen=True, repr=False)
class Report:
    """It is true if all is well, and prints its diagnosis first."""

    diagnosis: str  # one sentence; empty if all is well
    names: list[str]
    points: np.ndarray  # flat, one in each row
    checks: list[Check]
    kinks: list[int]  # the points that lay on a kink of the cost, and were moved off it
    trace_curves: Callable[[], Curves] = field(compare=False)

    @property
    def ok(self) -> bool:
        return not self.diagnosis

    @property
    def precision(self) -> str:
        """The dtype that the last function checked was found to compute in."""
        return self.checks[-1].precision if self.checks else self.points.dtype.name

    @cached_property
    def curves(self) -> Curves:
        """For `plot.verify`. They take some tens of passes over the rows, so they wait until they are asked for."""
        return self.trace_curves()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        failed = [check for check in self.checks if not check.ok]
        if self.ok:
            lines = [f"{check.name}: agree in {check.precision}." for check in self.checks]
            return "\n".join([f"All checks agree at {self._where()}.", *lines])
        if not failed:
            return printable(self.diagnosis)
        verdict = f"MISMATCH: {'; '.join(check.name for check in failed)}, at {self._where()}."
        return "\n\n".join([printable(self.diagnosis), *(check.table(_SHOWN_ENTRIES) for check in failed), verdict])

    def tables(self) -> str:
        """Every entry of every check, each at its worst point."""
        return "\n\n".join(check.table() for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for a number that isn't finite."""
        checks = [
            {"name": c.name, "ok": c.ok, "precision": c.precision, "mismatches": for_json(c.worst(_SHOWN_ENTRIES))}
            for c in self.checks
        ]
        counts = {"parameters": len(self.names), "points": len(self.points)}
        return {"ok": self.ok, "diagnosis": self.diagnosis, **counts, "kinks": self.kinks, "checks": checks}

    def _where(self) -> str:
        where = "1 point" if len(self.points) == 1 else f"{len(self.points)} points"
        return f"{where}, of which {len(self.kinks)} had to step off a kink" if self.kinks else where
