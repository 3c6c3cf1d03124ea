"""From checks to a diagnosis: compare, step off kinks and compare again, then explain the first failure.

A cause is named only if the values match what that mistake would give.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gradfit.studies.verify.checks import Along, Checker, Probe, had_float32_steps
from gradfit.studies.verify.functions import (
    SINGLE_EPS,
    ByHand,
    FunctionError,
    ParameterLayout,
    UsersFunction,
    WrongShapeError,
)
from gradfit.studies.verify.report import Check, Curves, Report
from gradfit.support.jax_settings import own_settings

# Causes, each with the values that it would give, and the factor by which their rounding would grow.
Suspects: TypeAlias = Iterator[tuple[str, np.ndarray, float]]

_ATTEMPTS = 4  # a point just off one kink may lie on another, but hardly three times over
_ROUGH = 0.01  # of the gradient: finite differences with more doubt than this can't show a mistake
_LISTED = 5
_HAIR = 1e-100  # as good as zero, but on one side of it


@dataclass(frozen=True)
class Examination:
    checker: Checker
    layout: ParameterLayout
    weight: float  # of all the rows
    l2: float
    gradient: UsersFunction | None
    hessian: UsersFunction | None
    by_hand: ByHand | None = None

    def report(self, points: np.ndarray) -> Report:
        try:
            report = self._report(points)
        except WrongShapeError as error:
            report = self._without_checks(self._about_shape(error, points), points)
        except FunctionError as error:
            report = self._without_checks(str(error), points)
        return report if report.ok else replace(report, diagnosis=self._about_broadcasting(points) or report.diagnosis)

    def _name(self, function: UsersFunction) -> str:
        return f"Your {function.name} against {self.checker.reference.standard}"

    def _without_checks(self, diagnosis: str, points: np.ndarray) -> Report:
        return Report(diagnosis, self.layout.names, points, [], [], partial(self._curves, points))

    def _report(self, points: np.ndarray) -> Report:
        checker, moved = self.checker, set[int]()
        along = checker.hessian_directions()
        for attempt in range(_ATTEMPTS):
            probe = checker.probe(points)
            checks = self._checks(probe, along)
            if all(check.ok for check in checks) or attempt == _ATTEMPTS - 1:
                break
            kinks = checker.kinks(probe)
            is_failing = checks[-1].failing(axis=1)
            if self.hessian and not checker.reference.is_quadratic and not is_failing.all():
                kinks = np.union1d(kinks, np.flatnonzero(is_failing))  # a Hessian may jump where the gradient doesn't
            if not len(kinks):
                break
            points = points.copy()
            points[kinks] = checker.nearby(points[kinks])
            moved.update(kinks.tolist())
        diagnosis, checks = self._explained(checks, probe, along)
        return Report(diagnosis, self.layout.names, points, checks, sorted(moved), partial(self._curves, points))

    def _checks(self, probe: Probe, along: Along) -> list[Check]:
        checker, checks = self.checker, []
        if self.by_hand:
            checks.append(checker.gradient("Hand-derived gradient against autodiff", self.by_hand, probe))
            products, dtype = self.by_hand.hessian_products(along.directions), self.by_hand.rows.y.dtype
            last = probe.at(-1)  # this Hessian is the same at every point
            checks.append(checker.hessian("Hand-derived Hessian against autodiff", products, dtype, last, along))
        if not checker.reference.doubts:
            checks.append(checker.differences(probe))
        if self.gradient:
            checks.append(checker.gradient(self._name(self.gradient), self.gradient, probe))
        if self.hessian:
            checks.append(self._hessian_check(probe, along))
        return checks

    def _hessian_check(self, probe: Probe, along: Along) -> Check:
        def products(function: UsersFunction) -> tuple[np.ndarray, np.dtype]:
            found = []
            for point in probe.points:
                matrix, dtype = function.hessian(point)
                # A random direction shows which rows are wrong, and a unit one picks a row out.
                is_random = np.count_nonzero(along.directions) > len(along.names)
                found.append(along.directions @ (matrix.T if is_random else matrix))
            return np.array(found), dtype

        assert self.hessian is not None
        name, (values, dtype) = self._name(self.hessian), products(self.hessian)
        check = self.checker.hessian(name, values, dtype, probe, along)
        if check.ok or dtype != np.float64:
            return check
        with suppress(ValueError):  # it may insist on its dtype
            if had_float32_steps(values, products(self.hessian.with_64_bits())[0]):
                return self.checker.hessian(name, values, np.dtype(np.float32), probe, along)
        return check

    def _explained(self, checks: list[Check], probe: Probe, along: Along) -> tuple[str, list[Check]]:
        doubt, size = (abs(values * self.checker.scales).max(axis=1) for values in (probe.doubts, probe.gradients))
        if np.isinf(doubt).any() or np.median(doubt) > _ROUGH * size.max() > 0:
            return "The cost is too noisy for finite differences, or is not finite near the points.", checks
        failed = next((check for check in checks if not check.ok), None)
        if failed is None:
            return "", checks
        if not np.isfinite(probe.gradients).all():
            where = _listed(self.layout.names, ~np.isfinite(probe.gradients).all(axis=0))
            return (
                f"Autodiff of the cost is not finite in {where}; jnp.where passes on a NaN from either branch.",
                checks,
            )
        if not failed.name.startswith("Your"):
            where = _listed(failed.entries, failed.failing(axis=0))
            return f"{failed.name} fails in {where}, so look for a wrong custom derivative or a stop_gradient.", checks

        is_hessian = failed.name.startswith("Your Hessian")
        if is_hessian and not self.checker.goes_entry_by_entry:
            rows = self.checker.faulty_rows(failed)
            if not (located := self._hessian_check(probe, rows)).ok:
                along, failed, checks = rows, located, [*checks[:-1], located]
        return Case(self, failed, probe.points, along if is_hessian else None).diagnosis(), checks

    def _about_shape(self, error: WrongShapeError, points: np.ndarray) -> str:
        slopes = np.sort(self.layout.slopes, axis=None)
        if self.layout.intercepts.size and error.values.shape == (len(points), slopes.size):
            probe = self.checker.probe(points)
            tolerance = self.checker.worst_rounding(SINGLE_EPS) * probe.sizes[:, slopes]
            if Check("", error.values, probe.gradients[:, slopes], tolerance, []).ok:
                return "Your gradient has no entry for the intercept, which comes first."
        return str(error)

    def _about_broadcasting(self, points: np.ndarray) -> str:
        """Empty unless y has the shape (m, 1), and all is well once it has the shape (m,)."""
        function = self.gradient or self.hessian
        if function is None or not has_a_column_for_y(function.data):
            return ""
        X, y = function.data
        gradient, hessian = (given and replace(given, data=(X, y[:, 0])) for given in (self.gradient, self.hessian))
        try:
            is_mended = replace(self, gradient=gradient, hessian=hessian)._report(points).ok
        except ValueError:
            return ""
        return broadcast_diagnosis(function.name, len(y)) if is_mended else ""

    @own_settings()
    def _curves(self, points: np.ndarray) -> Curves:
        checker, steps = replace(self.checker, rng=np.random.default_rng(0)), np.logspace(-12, 0, 25)
        probe = checker.probe(points[-1:])
        gradients = {checker.reference.standard: probe.gradients[0]}
        if self.gradient:
            gradients["your gradient"] = self.gradient.gradients(probe.points)[0][0]
        moves = steps[:, None] * probe.directions
        ahead, behind = checker.reference.costs([probe.points + moves, probe.points - moves])
        slopes = {name: gradient @ probe.directions[0] for name, gradient in gradients.items()}
        size = np.linalg.norm(probe.gradients[0] * probe.directions[0]) or 1
        return Curves(
            steps,
            {name: abs((ahead - behind) / (2 * steps) - slope) / size for name, slope in slopes.items()},
            {name: abs(ahead - probe.costs[0] - steps * slope) / size for name, slope in slopes.items()},
        )


def has_a_column_for_y(data: tuple[Any, ...]) -> bool:
    return len(data) == 2 and getattr(data[1], "shape", ())[1:] == (1,)


def broadcast_diagnosis(name: str, rows: int) -> str:
    return f"Your {name} broadcasts y of shape ({rows}, 1) against a vector, to {rows:,} × {rows:,}; use y.ravel()."


class Case:
    """A failed check of the user's gradient, or of their Hessian `along` some directions, and its possible causes."""

    def __init__(self, examination: Examination, check: Check, points: np.ndarray, along: Along | None) -> None:
        self.check, self.points, self.along = check, points, along
        self.layout, self.weight, self.l2 = examination.layout, examination.weight, examination.l2
        self.reference, self.rows = examination.checker.reference, examination.checker.rows
        self.subject = "Hessian" if along else "gradient"
        # The derivatives of ridge penalties of strength 1: they multiply θ, or the directions.
        multiplied = np.tile(along.directions, (len(points), 1, 1)) if along else points.astype(np.float64)
        places = np.arange(len(self.layout.names))
        self.on_slopes, self.on_intercepts, self.on_all = (
            np.where(np.isin(places, penalised), multiplied, 0).reshape(check.expected.shape)
            for penalised in (self.layout.slopes, self.layout.intercepts, places)
        )

    def diagnosis(self) -> str:
        check, wrong = self.check, self.check.failing(axis=0)
        if not np.isfinite(check.values).all():
            kind = "NaN" if np.isnan(check.values).any() else "infinite"
            return f"Your {self.subject} is {kind} in {_listed(check.entries, ~np.isfinite(check.values).all(axis=0))}."
        with np.errstate(all="ignore"):
            for suspects in (self._factor_or_penalty(), self._others(wrong), self._fitted()):
                for cause, values, factor in suspects:
                    # Rounding is in proportion to the values as they were worked out.
                    if check._replace(expected=values, tolerance=check.tolerance * abs(factor)).ok:
                        return f"Your {self.subject} {cause}."
        return f"Your {self.subject} differs from {self.reference.standard} in {_listed(check.entries, wrong)}."

    def _factor_or_penalty(self) -> Suspects:
        expected, penalty = self.check.expected, self.l2 * self.on_slopes
        yield "has the wrong sign", -expected, 1
        for factor, words in self._factors():
            yield f"is {words}", factor * expected, factor
            yield f"has the wrong sign, and is {words}", -factor * expected, factor
        if self.l2:
            for factor, words in self._factors():
                values = factor * (expected - penalty) + penalty
                yield f"has the right penalty, but the rest is {words}", values, max(factor, 1)
            yield "has the right penalty, but the rest has the wrong sign", 2 * penalty - expected, 1
            yield "leaves out the penalty", expected - penalty, 1
            yield "penalises the intercept too, which the cost doesn't", expected + self.l2 * self.on_intercepts, 1

    def _factors(self) -> Iterator[tuple[float, str]]:
        m, weight, targets = self.rows, self.weight, self.layout.slopes.shape[1]
        yield 2, "2 times too large, as if the cost lacked its ½"
        yield 0.5, "½ of what it should be"
        yield m, f"m = {m:,} times too large, as if it summed over the rows in place of averaging"
        yield 1 / m, f"1/m of what it should be, as if it divided by the m = {m:,} rows once too often"
        yield 2 * m, f"2m = {2 * m:,} times too large, as if the cost were the plain sum of squares"
        if m > 1:
            yield m / (m - 1), "m/(m − 1) times too large, as if it divided by m − 1 in place of m"
            yield (m - 1) / m, "(m − 1)/m of what it should be"
        if weight != m:
            yield weight / m, "off by Σw/m, as if it divided by the number of rows in place of the sum of the weights"
            yield weight, "Σw times too large, as if it didn't divide by the sum of the weights"
        if targets > 1:
            yield (
                1 / targets,
                f"1/{targets} of what it should be, as if it averaged over the targets in place of summing",
            )

    def _fitted(self) -> Suspects:
        """Causes with a number that is chosen to fit. They come last, as they could more easily fit by chance."""
        expected, l2, slopes = self.check.expected, self.l2, self.on_slopes
        factor = self._multiple(self.check.values, expected)
        yield f"is {factor:.9g} times the right one", factor * expected, factor
        if l2:
            ratio = 1 + self._multiple(self.check.values - expected, l2 * slopes)
            yield f"has {ratio:.4g} times the right penalty", expected + (ratio - 1) * l2 * slopes, 1
            return
        # The user's own cost may hold a penalty, which shows by the form of the difference.
        forms = {
            "an L2 penalty on the slopes": slopes,
            "an L2 penalty on the intercept": self.on_intercepts,
            "an L2 penalty": self.on_all,
        }
        if self.subject == "gradient":
            forms |= {"an L1 penalty on the slopes": np.sign(slopes), "an L1 penalty": np.sign(self.on_all)}
        for name, form in forms.items():
            strength = self._multiple(self.check.values - expected, form)
            cause = f"leaves out {name}" if strength < 0 else f"has {name} that the cost doesn't"
            if np.count_nonzero(form) > 2:  # fewer values could fit by chance
                yield f"{cause}, of strength {abs(strength):.4g}", expected + strength * form, 1

    def _others(self, wrong: np.ndarray) -> Suspects:
        check, values, expected = self.check, self.check.values, self.check.expected
        if unweighted := self.reference.without_weights():
            found = self.along.products(unweighted, self.points) if self.along else unweighted.at(self.points)[1]
            yield "ignores the weights", found, 1
        if self.subject == "gradient" and self.layout.intercepts.size:
            yield from self._intercepts()
        names = _listed(check.entries, wrong)
        yield f"has lost {names}: it is 0 there", np.where(wrong, 0, expected), 1
        yield f"has the wrong sign in {names}", np.where(wrong, -expected, expected), 1
        # At a random point the entries all differ, so sorting pairs each with the one that it really is.
        (places,), order = wrong.nonzero(), np.arange(len(wrong))
        order[places[np.argsort(values[-1, places])]] = places[np.argsort(expected[-1, places])]
        if len(places) > 1 and check._replace(expected=expected[:, order], tolerance=check.tolerance[:, order]).ok:
            first = f"in the place of {check.entries[places[0]]} it has {check.entries[order[places[0]]]}"
            yield f"has the entries {names} in another order: {first}", values, 1

    def _intercepts(self) -> Suspects:
        points, intercepts = self.points.astype(np.float64), self.layout.intercepts
        is_intercept = np.isin(np.arange(points.shape[1]), intercepts)
        # Rows of zeros may then lie on a kink of the loss, where either side's slope is right, and so is their mean.
        sides = [self.reference.at(np.where(is_intercept, side, points))[1] for side in (_HAIR, -_HAIR)]
        for without in (*sides, (sides[0] + sides[1]) / 2):
            yield "leaves the intercept out of the hypothesis", without, 1
            yield "leaves out the intercept", np.where(is_intercept, 0, without), 1
        if len(self.layout.structure.shapes) == 1:
            # θ is then read in other units, so the tolerances are those of other sizes too.
            moved = np.roll(self.reference.at(np.roll(points, len(intercepts), axis=1))[1], -len(intercepts), axis=1)
            tolerance = np.roll(self.check.tolerance, -len(intercepts), axis=1)
            usual = (abs(self.check.expected) / self.check.tolerance).max(axis=1)
            growth = np.fmax((abs(moved) / tolerance).max(axis=1) / usual, 1)
            if self.check._replace(expected=moved, tolerance=tolerance * growth[:, None]).ok:
                yield "takes the intercept to be last in theta, but it comes first", self.check.values, 1

    def _multiple(self, values: np.ndarray, form: np.ndarray) -> float:
        """The multiple of `form` that is nearest to the values, in units of the tolerances."""
        tolerance = np.where(self.check.tolerance > 0, self.check.tolerance, np.inf)
        form = form / tolerance
        return float(np.vdot(values / tolerance, form) / np.vdot(form, form))


def _listed(names: list[str], chosen: np.ndarray) -> str:
    (places,) = chosen.nonzero()
    if len(places) == len(names) > _LISTED:
        return "every entry"
    first = ", ".join(names[place] for place in places[:_LISTED])
    return first if len(places) <= _LISTED else f"{first} and {len(places) - _LISTED:,} more"
