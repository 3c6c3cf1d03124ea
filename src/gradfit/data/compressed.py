"""Any number of rows, reduced to what least squares needs of them."""

import io
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from gradfit.core.factor import Factor, by_qr
from gradfit.data.schema import Omissions, Schema, merged_schema
from gradfit.limits import check_factor_size

_ARRAYS = ("origin", "offset", "factor", "resolution")


@dataclass(frozen=True, eq=False)
class Compressed:
    """The means of [X y] and the triangular factor of their covariance. `a + b` stands for the rows of both."""

    origin: np.ndarray = field(repr=False)  # near the means; apart from `offset`, so large ones merge exactly
    offset: np.ndarray = field(repr=False)
    factor: np.ndarray = field(repr=False)  # at most n + 1 rows
    features: int
    rows: int  # of positive weight
    weight: float
    rounding: float = field(repr=False)  # relative error in the covariance from Gram products; 0 from QR
    resolution: np.ndarray = field(repr=False)  # the relative rounding that X came with, in all or by column
    schema: Schema | None = field(repr=False)
    omissions: Omissions = field(repr=False)
    inverse: np.ndarray | None = field(default=None, repr=False)  # of the factor's X part, if already known

    @property
    def mean(self) -> np.ndarray:
        return self.origin + self.offset

    @property
    def width(self) -> int:
        """The columns of [X y]."""
        return len(self.origin)

    def as_factor(self) -> Factor:
        return Factor(
            features=self.features,
            mean=self.mean,
            triangle=self.factor,
            rows=float(self.rows),
            rounding=self.rounding,
            resolution=self.resolution,
            inverse=self.inverse,
        )

    def __add__(self, other: "Compressed") -> "Compressed":
        if not isinstance(other, Compressed):
            return NotImplemented
        schema = merged_schema(self.schema, other.schema)
        check_factor_size(len(self.factor) + len(other.factor), len(schema.terms) if schema else self.features)
        a, b = self.recoded(schema), other.recoded(schema)
        if (a.features, len(a.origin)) != (b.features, len(b.origin)):
            raise ValueError(
                f"the parts have different columns: {a.features} in X and {len(a.origin) - a.features} in y, "
                f"against {b.features} and {len(b.origin) - b.features}"
            )
        if a.weight < b.weight:  # the heavier part's origin is the nearer to the new means
            a, b = b, a
        weight = a.weight + b.weight
        share_a, share_b = (a.weight / weight, b.weight / weight) if weight else (1.0, 0.0)
        gap = (b.origin - a.origin) + (b.offset - a.offset)
        stacked = np.vstack([share_a**0.5 * a.factor, share_b**0.5 * b.factor, (share_a * share_b) ** 0.5 * gap])
        return Compressed(
            origin=a.origin,
            offset=a.offset + share_b * gap,
            factor=by_qr(stacked, a.features),
            features=a.features,
            rows=a.rows + b.rows,
            weight=weight,
            rounding=max(a.rounding, b.rounding),
            resolution=np.maximum(a.resolution, b.resolution),
            schema=schema,
            omissions=self.omissions + other.omissions,
        )

    def __radd__(self, other: Any) -> "Compressed":
        return self if other == 0 else NotImplemented  # for sum()

    def without_intercept(self) -> "Compressed":
        """In the columns that a fit with no intercept takes."""
        return self.in_schema(self.schema and self.schema.without_intercept())

    def in_schema(self, schema: Schema | None) -> "Compressed":
        """In these columns, with a triangular factor again."""
        recoded = self.recoded(schema)
        if recoded is self:
            return self
        return replace(recoded, factor=by_qr(recoded.factor, recoded.features), inverse=None)

    def to_bytes(self) -> bytes:
        """For the exchange between processes; not a file format."""
        header = asdict(replace(self, inverse=None))
        arrays = {name: header.pop(name) for name in _ARRAYS}
        buffer = io.BytesIO()
        np.savez(buffer, header=json.dumps(header).encode(), **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Compressed":
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        header = json.loads(arrays["header"].item())
        header.update(schema=Schema.from_dict(header["schema"]), omissions=Omissions(**header["omissions"]))
        return cls(**header, **{name: arrays[name] for name in _ARRAYS})

    def recoded(self, schema: Schema | None) -> "Compressed":
        own, n = self.schema, self.features
        if own is None or schema is None or own == schema:
            return self

        def recode(values: np.ndarray, ones: float) -> np.ndarray:
            return np.hstack([own.recode(values[:, :n], schema, ones), values[:, n:]])

        origin, offset = recode(self.origin[None], 1)[0], recode(self.offset[None], 0)[0]
        factor, resolution = recode(self.factor, 0), own.recode_precision(self.resolution, schema)
        columns: dict[str, Any] = {"features": len(schema.terms), "schema": schema, "resolution": resolution}
        return replace(self, origin=origin, offset=offset, factor=factor, **columns)
