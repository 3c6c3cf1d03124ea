"""Nearly doubled precision from float64 operations, with matrix products still on BLAS.

Sums and products use the error-free transformations of Knuth and Dekker. Matrix products use Ozaki's scheme:
cut both sides into slices so short that their products, and the sums of those, are exact.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradfit.linalg import Array, Scalar, absolute, namespace, power_of_two_above


@jax.tree_util.register_dataclass
@dataclass
class Doubled:
    """The unevaluated sum `high + low`, where `high` is that sum rounded."""

    high: Any
    low: Any

    @classmethod
    def of(cls, values: Array) -> "Doubled":
        return cls(values, namespace(values).zeros(values.shape))

    def __len__(self) -> int:
        return len(self.high)

    def __add__(self, other: Any) -> "Doubled":
        total = _exact_sum(self.high, rounded(other))
        low = total.low + (self.low + other.low if isinstance(other, Doubled) else self.low)
        return _renormalised(total.high, low)

    def __sub__(self, other: Array) -> "Doubled":
        return self + -other

    def __mul__(self, other: Any) -> "Doubled":
        high, low = _parts(other)
        (a1, a2), (b1, b2) = _halves(self.high), _halves(high)
        # Each product of halves is exact, so it doesn't matter whether the compiler fuses them.
        return _exact_sum(a1 * b1, a1 * b2 + a2 * b1) + (a2 * b2 + (self.low * high + self.high * low))

    def __truediv__(self, other: float) -> "Doubled":
        first = self.high / other
        return _renormalised(first, (self + Doubled.of(first) * np.array(-other)).high / other)

    def sum(self, axis: int) -> "Doubled":
        scale = _column_scale(self.high)
        first, second, rest = _slices(self.high / scale, exact_bits(len(self.high)))
        rest = rest + self.low / scale
        return _from_slices(first.sum(axis), second.sum(axis), rest.sum(axis), scale)


@dataclass
class Sliced:
    """A matrix, as `left * sum(slices) * right.T`, whose products with a `Doubled` keep about 40 more bits."""

    slices: tuple[Array, ...]
    left: Scalar
    right: Scalar

    @classmethod
    def of(cls, matrix: Array) -> "Sliced":
        scale = _column_scale(matrix)
        return cls(_slices(matrix / scale, exact_bits(max(matrix.shape))), 1.0, scale[:, None])

    @property
    def T(self) -> "Sliced":
        return Sliced(tuple(part.T for part in self.slices), self.right, self.left)

    def dot(self, other: Doubled) -> Doubled:
        a1, a2, a3 = self.slices
        high = other.high * self.right
        scale = _column_scale(high)
        b = high / scale
        b1, b2, b3 = _slices(b, exact_bits(max(a1.shape)))
        b3 = b3 + other.low * self.right / scale
        rest = a1.dot(b3) + a2.dot(b2 + b3) + a3.dot(b)
        return _from_slices(a1.dot(b1), a1.dot(b2) + a2.dot(b1), rest, scale * self.left)


def rounded(value: Any) -> Array:
    return _parts(value)[0]


def _parts(value: Any) -> tuple[Array, Scalar]:
    return (value.high, value.low) if isinstance(value, Doubled) else (value, 0.0)


def _exact_sum(a: Array, b: Array) -> Doubled:
    total = a + b
    b_share = total - a
    return Doubled(total, (a - (total - b_share)) + (b - b_share))


def _renormalised(high: Array, low: Array) -> Doubled:
    """Half the work of `_exact_sum`. Where `high` has cancelled below `low`, it errs only in low's last digit."""
    total = high + low
    return Doubled(total, low - (total - high))


def _from_slices(first: Array, second: Array, rest: Array, scale: Array) -> Doubled:
    leading = _exact_sum(first, second)
    total = _renormalised(leading.high, leading.low + rest)
    return Doubled(total.high * scale, total.low * scale)


def _halves(values: Array) -> tuple[Array, Array]:
    """Two parts of 26 bits each, so that the product of any two parts is exact."""
    scale = power_of_two_above(absolute(values))
    high = namespace(values).rint(values / scale * 2.0**26) * 2.0**-26 * scale
    return high, values - high


def exact_bits(terms: int) -> int:
    """The longest slices whose products can be summed over this many terms without rounding."""
    return (53 - math.ceil(math.log2(terms))) // 2


def _column_scale(values: Array) -> Array:
    return power_of_two_above(absolute(values).max(axis=0))


def _slices(values: Array, bits: int) -> tuple[Array, Array, Array]:
    """Values within ±1 as multiples of 2^-bits, multiples of 2^-2bits, and what is left."""
    xp = namespace(values)
    first = xp.rint(values * 2.0**bits) * 2.0**-bits
    rest = values - first
    second = xp.rint(rest * 4.0**bits) * 4.0**-bits
    return first, second, rest - second
