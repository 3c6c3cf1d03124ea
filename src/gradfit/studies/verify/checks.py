"""Where to compare derivatives, and how: with tolerances that are the rounding that each could have."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gradfit.data.moments import means_and_variances, sample
from gradfit.data.rows import Rows
from gradfit.linalg import EPS
from gradfit.studies.verify.differences import DifferencedCost
from gradfit.studies.verify.functions import SINGLE_EPS, ByHand, ParameterLayout, ReferenceCost, UsersFunction, eps_of
from gradfit.studies.verify.report import Check

Standard: TypeAlias = ReferenceCost | DifferencedCost
_SINGLE = np.dtype(np.float32)
_ENTRYWISE_PARAMETERS, _ENTRYWISE_WORK = 64, 2**22  # past either, random directions come first
_SHOWN_ROWS = 8  # of a large Hessian that is wrong, compared entry by entry
_OTHER_STEPS = (2.0**-7, 2.0**5)  # for a cost that bends sharply, and for one that is mostly a large constant
_NEARBY = 2.0**-10  # of the scales: far enough to change every rounding, near enough to keep a mistake as it is
_NEARBY_POINTS = 4
_FEW_ROUNDINGS = 16  # in working out one row's term, with a margin
_FLOAT64_FLOOR = 1e-12  # no mistake is this small, so float64 can afford a wide margin
_VISIBLE_SLIP = 0.01  # over m: a tolerance well below the change from m to m − 1
_SAME_IN_FLOAT64 = 1e-10  # far above float64's rounding, and far below float32's
_NOISY = 0.05  # a difference that changes by this share between nearby points is rounding, and no mistake
_RANDOM_POINTS = 4
_SHRINKINGS = 8  # by 8 each, of a random point at which the cost is out of range
_LARGEST_COST = 1e30  # times the least: past this, a function that computes in float32 would overflow


class Probe(NamedTuple):
    """The reference at each point, and a step to either side along a random direction."""

    points: np.ndarray
    costs: np.ndarray
    gradients: np.ndarray
    directions: np.ndarray
    slopes: np.ndarray  # along the directions, by central differences
    gradient_changes: np.ndarray  # between the two sides
    sizes: np.ndarray  # of the terms that make up each entry of the gradient
    sensitivities: np.ndarray  # of each entry to θ; at least its size
    doubts: np.ndarray  # in the gradients, if they are not exact

    def at(self, point: int) -> "Probe":
        return Probe(*(part[[point]] for part in self))


class Along(NamedTuple):
    """The directions in which a Hessian is compared."""

    directions: np.ndarray
    names: list[str]

    def products(self, reference: Standard, points: np.ndarray) -> np.ndarray:
        """(points, directions × parameters)."""
        each_point = np.repeat(points, len(self.names), axis=0)
        each_direction = np.tile(self.directions, (len(points), 1))
        return reference.hessian_products(each_point, each_direction).reshape(len(points), -1)


@dataclass(frozen=True)
class Checker:
    reference: Standard
    names: list[str]
    scales: np.ndarray  # a change of this size in a parameter moves the cost by about its own size
    rows: int
    rng: np.random.Generator

    @property
    def step(self) -> float:
        """The cube root of the precision balances a central difference's truncation and its rounding."""
        return 2.0 ** round(math.log2(self.reference.eps) / 3)

    @property
    def goes_entry_by_entry(self) -> bool:
        count = len(self.names)
        return count <= _ENTRYWISE_PARAMETERS and count**2 * self.rows <= _ENTRYWISE_WORK

    def random_directions(self, count: int) -> np.ndarray:
        """No entry is near zero, so a fault in any one shows."""
        shape = (count, len(self.names))
        return self.rng.choice([-1, 1], shape) * self.rng.uniform(0.5, 1, shape) * self.scales

    def probe(self, points: np.ndarray) -> Probe:
        directions = self.random_directions(len(points)) * (1 + abs(points) / self.scales) / len(self.names) ** 0.5
        moves = self.step * directions
        (costs, ahead, behind), (gradients, *sides) = self.reference.at([points, points + moves, points - moves])
        changes = sides[0] - sides[1]
        sensitivity = abs(changes) / (2 * self.step)  # the change in each entry when θ changes by its own size

        def with_floor(sizes: np.ndarray) -> np.ndarray:
            """An entry may happen to cancel. Its terms are then like the other entries', or the cost over its scale."""
            cost = min(abs(costs).min(), np.ptp(costs))  # a constant in the cost has no part in the gradient
            typical = np.maximum(np.median(sizes * self.scales, axis=1, keepdims=True), cost)
            return sizes + typical / self.scales

        # A sum's terms are out of sight, but are about as large as the entry or its sensitivity. A sensitivity
        # beyond any entry's size only passes on the rounding of the inputs, which doesn't grow with the rows.
        beyond = np.maximum(sensitivity - abs(gradients).max(axis=0), 0)
        discount = 1 - _FEW_ROUNDINGS / (_FEW_ROUNDINGS + math.sqrt(self.rows) / 2)
        return Probe(
            points=points,
            costs=costs,
            gradients=gradients,
            directions=directions,
            slopes=(ahead - behind) / (2 * self.step),
            gradient_changes=changes,
            sizes=with_floor(abs(gradients) + sensitivity - discount * beyond),
            sensitivities=with_floor(abs(gradients) + sensitivity),
            doubts=self.reference.doubts.at(points)[1] if self.reference.doubts else np.zeros_like(gradients),
        )

    def kinks(self, probe: Probe) -> np.ndarray:
        """The points with a jump in the gradient within a step of them. A smooth change would halve with the step."""
        moves = self.step / 2 * probe.directions
        ahead, behind = self.reference.at([probe.points + moves, probe.points - moves])[1]
        jumps = abs(probe.gradient_changes - 2 * (ahead - behind))
        smooth = (
            _NOISY * abs(probe.gradient_changes) + self.worst_rounding(self.reference.eps) * probe.sizes + probe.doubts
        )
        return np.flatnonzero(~(jumps <= smooth).all(axis=1))

    def nearby(self, points: np.ndarray) -> np.ndarray:
        return (points + _NEARBY * self.random_directions(len(points))).astype(points.dtype)

    def worst_rounding(self, eps: float) -> float:
        """Of a sum over the rows, relative to its terms. The errors of nearly equal terms add up and don't cancel."""
        return _FEW_ROUNDINGS * eps + self.rows / 4 * min(eps, SINGLE_EPS)  # half precision is summed in float32

    def usual_rounding(self, eps: float) -> float:
        """Errors mostly cancel. Where the worst case would hide a slip of one part in m, allow only for that."""
        cancelling = _FEW_ROUNDINGS * eps + math.sqrt(self.rows) / 2 * min(eps, SINGLE_EPS)
        if eps > EPS:
            return cancelling
        return max(cancelling, _FLOAT64_FLOOR, min(self.worst_rounding(eps), _VISIBLE_SLIP / self.rows))

    def differences(self, probe: Probe) -> Check:
        """Finite differences against autodiff. This is what shows a wrong custom derivative in the cost itself."""
        if self.goes_entry_by_entry:
            return self._differences(probe, np.diag(self.scales)[None], self.names, self.scales)
        check = self._differences(probe, probe.directions[:, None], ["a random direction"], known=probe.slopes)
        if check.ok:
            return check
        # Halve the direction until one entry is left, keeping the half that disagrees more.
        worst, entries = probe.at(int(check.excess.argmax())), np.arange(len(self.names))
        while len(entries) > 1:
            halves = np.array_split(entries, 2)
            masks = [np.isin(np.arange(len(self.names)), half) for half in halves]
            both = self._differences(worst, np.where(masks, worst.directions, 0)[None], ["", ""])
            entries = halves[both.excess.argmax()]
        unit = np.eye(1, len(self.names), entries[0]) * self.scales
        located = self._differences(probe, unit[None], [self.names[entries[0]]], self.scales[entries])
        return check if located.ok else located

    def gradient(self, name: str, function: UsersFunction | ByHand, probe: Probe) -> Check:
        """A failure gets two more hearings, in case it is the function's own rounding."""

        def compared(values: np.ndarray, dtype: np.dtype) -> Check:
            tolerance = self.usual_rounding(max(eps_of(dtype), self.reference.eps)) * probe.sizes + probe.doubts
            return Check(name, values, probe.gradients, tolerance, self.names, dtype.name)

        values, dtype = function.gradients(probe.points)
        if (check := compared(values, dtype)).ok:
            return check
        sizes = np.where(probe.sizes > 0, probe.sizes, np.inf)
        loosest = self.worst_rounding(max(eps_of(dtype), SINGLE_EPS)) * probe.sizes + probe.doubts

        # First, what 64 bits change is rounding, as far as rounding could go.
        with suppress(ValueError):  # it may insist on its dtype
            precise = function.with_64_bits().gradients(probe.points)[0]
            if dtype == np.float64 and had_float32_steps(values, precise):
                dtype = _SINGLE
            growth = np.fmax(abs(precise / sizes).max() / abs(probe.gradients / sizes).max(), 1)  # of a wrong one
            is_rounding = (abs(values - precise) <= growth * loosest).all(axis=1)
            if is_rounding.mean() > 0.5:  # then the other points are ill-conditioned, or lie on a kink in float32
                check = compared(np.where(np.isfinite(values), precise, values), dtype)
        is_widespread = dtype != np.float64 or check.failing(axis=1).mean() > 0.5  # float32 steps would show all over
        if check.ok or not is_widespread or not check._replace(tolerance=loosest).ok:
            return check

        # Then, rounding that is written into the function changes from one point to the next, as a mistake doesn't.
        difference, noise = values - probe.gradients, np.zeros(len(values))
        for _ in range(_NEARBY_POINTS):
            points = self.nearby(probe.points)
            change = function.gradients(points)[0] - self.reference.at(points)[1] - difference
            noise = np.maximum(noise, (abs(change) / sizes).max(axis=1))
        if not (noise > _NOISY * (abs(difference) / sizes).max(axis=1))[check.failing(axis=1)].all():
            return check
        check = compared(values, _SINGLE if dtype == np.float64 and noise.max() > self.worst_rounding(EPS) else dtype)
        return check._replace(tolerance=np.clip(4 * noise[:, None] * probe.sizes, check.tolerance, loosest))

    def hessian_directions(self) -> Along:
        if self.goes_entry_by_entry:
            return Along(np.eye(len(self.names)), self.names)
        return Along(self.random_directions(1), ["a random direction"])

    def hessian(self, name: str, values: np.ndarray, dtype: np.dtype, probe: Probe, along: Along) -> Check:
        """`values` holds the Hessian's product with each direction at each point."""
        expected = along.products(self.reference, probe.points)
        curvature = np.median(probe.sensitivities * self.scales, axis=1)[:, None, None]
        sizes = curvature * np.linalg.norm(along.directions / self.scales, axis=1)[:, None] / self.scales
        rounding = self.worst_rounding(max(eps_of(dtype), self.reference.eps))
        tolerance = rounding * (abs(expected) + sizes.reshape(expected.shape))
        if self.reference.doubts:
            tolerance += along.products(self.reference.doubts, probe.points)
        names = [f"({row}, {column})" for row in along.names for column in self.names]
        return Check(name, values.reshape(expected.shape), expected, tolerance, names, dtype.name)

    def faulty_rows(self, check: Check) -> Along:
        """After a random direction has shown which rows of a Hessian are wrong, the worst of those."""
        excess = check.excess.max(axis=0)
        rows = np.sort(np.argsort(-excess)[: min(_SHOWN_ROWS, (excess > 1).sum())])
        return Along((rows[:, None] == np.arange(len(self.names))).astype(float), [self.names[row] for row in rows])

    def _differences(
        self,
        probe: Probe,
        directions: np.ndarray,
        names: list[str],
        unit: float | np.ndarray = 1,
        known: np.ndarray | None = None,
    ) -> Check:
        """Along (points or 1, count, parameters) directions. A point that fails is tried with other steps."""
        eps = self.reference.eps
        expected = (directions * probe.gradients[:, None]).sum(axis=2)
        # Kinks within the step, and third derivatives, leave an error of about the step's own size.
        truncation = self.worst_rounding(eps) if self.reference.is_quadratic else 2 * self.step
        allowed = truncation * abs(directions * probe.sensitivities[:, None]).sum(axis=2)
        cost_sizes = abs(probe.costs) + abs(probe.points * probe.sizes).sum(axis=1)
        rounding = self.worst_rounding(eps) if eps == EPS else self.usual_rounding(eps)
        best = None
        for step in (self.step, *(self.step * other for other in _OTHER_STEPS)):
            if best is None and known is not None:
                values = known[:, None]
            else:
                sides = probe.points[:, None] + np.array([step, -step])[:, None, None, None] * directions
                ahead, behind = self.reference.costs(sides)
                values = (ahead - behind) / (2 * step)
            tolerance = allowed + rounding * cost_sizes[:, None] / step
            check = Check(
                "Finite differences against autodiff", values / unit, expected / unit, tolerance / unit, names
            )
            if best is not None:
                is_better = (best.excess > 1) & (check.excess <= 1)
                check = best._replace(
                    values=np.where(is_better, check.values, best.values),
                    tolerance=np.where(is_better, check.tolerance, best.tolerance),
                )
            if (best := check).ok:
                break
        return check


def had_float32_steps(values: np.ndarray, precise: np.ndarray) -> bool:
    """Whether float64 values change once all is in 64 bits, or have many digits that all end where float32's do."""
    mantissas = np.frexp(values)[0]
    ends_early = (mantissas * 2**24 % 1 == 0).all() and (mantissas * 2**16 % 1 != 0).any()
    return bool(ends_early) or not np.allclose(values, precise, rtol=_SAME_IN_FLOAT64, atol=0, equal_nan=True)


class ColumnSizes(NamedTuple):
    """Of [X y]."""

    mean: np.ndarray
    spread: np.ndarray
    size: np.ndarray  # the root mean square; never zero

    @classmethod
    def of(cls, rows: Rows) -> "ColumnSizes":
        mean, variance = means_and_variances(rows)
        size = np.hypot(mean, variance**0.5)
        is_usable = (variance > 0) & (variance < np.inf)
        if not is_usable.all():  # a column is constant, or its squares left the range
            size = np.where(is_usable, size, abs(sample(rows).values).max(axis=0))
        size = np.where(size > 0, size, 1)
        return cls(mean, np.where(is_usable, variance**0.5, size), size)


def scales(columns: ColumnSizes | None, layout: ParameterLayout) -> np.ndarray:
    """Sizes at which each parameter moves the hypothesis by about as much as y. Failing that, each leaf's own."""
    if columns is None or not layout.slopes.size:
        parts = np.split(layout.example, np.cumsum(layout.structure.sizes)[:-1])
        return np.concatenate([np.full(len(part), abs(part).max(initial=0) or 1.0) for part in parts])
    n, found = len(layout.slopes), np.empty(len(layout.names))
    found[layout.slopes] = columns.size[n:] / columns.size[:n, None]
    found[layout.intercepts] = columns.size[n:][: layout.intercepts.size]
    return found


def default_points(columns: ColumnSizes | None, layout: ParameterLayout, rng: np.random.Generator) -> np.ndarray:
    """The example, and random points about it."""
    n, normals = len(layout.slopes), rng.standard_normal((_RANDOM_POINTS, len(layout.names)))
    # Together the slopes move the hypothesis by about y's size, however many they are.
    normals *= max(n / 4, 1) ** -0.5 if n else 0.25
    points = np.vstack([layout.example, layout.example + normals * scales(columns, layout)])
    if columns and layout.intercepts.size:
        # Under a large offset all residuals would have one sign, and a robust loss would hide most mistakes.
        # So the last point passes through the middle of the data.
        slopes = normals[-1, layout.slopes] * columns.spread[n:] / columns.spread[:n, None]
        height = columns.mean[n:] + normals[-1, layout.intercepts] * columns.spread[n:] / 2
        points[-1, layout.slopes], points[-1, layout.intercepts] = slopes, height - columns.mean[:n] @ slopes
    return points


def in_range(points: np.ndarray, reference: Standard, may_move: bool) -> np.ndarray:
    """Default points move towards the first until the cost is finite there, as for exp(h) it soon isn't."""
    for _ in range(_SHRINKINGS):
        costs = abs(reference.costs(points))
        is_usable = costs < _LARGEST_COST * max(np.fmin.reduce(costs), 1) if may_move else np.isfinite(costs)
        if is_usable.all() or not may_move:
            break
        points = np.where(is_usable[:, None], points, points[0] + (points - points[0]) / 8)
    if not (is_usable.any() if may_move else is_usable.all()):
        raise ValueError("the cost is not finite at some of the points; pass others with points=")
    return points[is_usable]
