"""What the columns of a design matrix mean, and what was left out on the way to it."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gradfit.errors import MAX_COLUMNS, MAX_LEVELS
from gradfit.support.output import counted

NO_TERMS = "no feature is left to fit: each text column has only one level in the rows that are used"
IN_A_FIT = ". To go on, "  # begins advice that only a fit can take
EXACT = float(np.finfo(np.float64).eps)  # the relative rounding of float64


class Notation(NamedTuple):
    """How a column's numbers are written."""

    before: str = ""  # a unit
    after: str = ""
    thousands: str = ""

    @property
    def in_words(self) -> str:
        unit = [f"in {(self.before + self.after).strip()!r}"] if self.before or self.after else []
        return ", ".join([*unit, *([f"with {self.thousands!r} between thousands"] if self.thousands else [])])


class Column(NamedTuple):
    """One column of a table. Dates count days; text has an indicator for each level but the first."""

    name: str
    kind: Literal["number", "date", "text"] = "number"
    levels: tuple[str, ...] = ()  # in order
    keeps_first: bool = False  # the first level has an indicator too, in place of an intercept
    order: tuple[str, ...] = ()  # as the user's type declares it
    notation: Notation = Notation()
    is_day_first: bool | None = None  # in its dates, if they aren't ISO's
    missing_is_level: bool = False

    def in_order(self, levels: Iterable[str]) -> tuple[str, ...]:
        """As declared; otherwise numbers by size, and then words by their letters."""
        places = {level: place for place, level in enumerate(self.order)}

        def rank(level: str) -> tuple[int, float, str]:
            size = float(level) if re.fullmatch(r"-?\d+(\.\d+)?", level) else math.inf
            return places.get(level, len(places)), size, level

        return tuple(sorted(levels, key=rank))

    @property
    def indicated(self) -> tuple[str, ...]:
        """The levels that have an indicator."""
        return self.levels if self.keeps_first else self.levels[1:]

    @property
    def terms(self) -> list[str]:
        return [f"{self.name}={level}" for level in self.indicated] if self.kind == "text" else [self.name]


@dataclass(frozen=True)
class Schema:
    """The table columns behind X and y. Each batch of rows has its own, with the levels that it saw."""

    features: tuple[Column, ...]
    targets: tuple[str, ...]
    na: tuple[str, ...] | None = None  # the words for a missing cell, if they aren't the usual ones
    decimal: str | None = None  # the mark, if it was given or the table showed it

    @classmethod
    def unnamed(cls, features: int, targets: int) -> "Schema":
        """The names that plain arrays go by."""
        names = ("y",) if targets == 1 else tuple(f"y{index + 1}" for index in range(targets))
        return cls(tuple(Column(f"x{index + 1}") for index in range(features)), names)

    @classmethod
    def from_dict(cls, saved: dict[str, Any] | None) -> "Schema | None":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        if saved is None:
            return None
        features = tuple(
            column._replace(levels=tuple(column.levels), order=tuple(column.order), notation=Notation(*column.notation))
            for column in (Column(*fields) for fields in saved["features"])
        )
        na = None if saved.get("na") is None else tuple(saved["na"])
        return cls(features, tuple(saved["targets"]), na, saved.get("decimal"))

    @property
    def terms(self) -> list[str]:
        """One name for each column of X."""
        return [term for column in self.features for term in column.terms]

    @property
    def single_levels(self) -> dict[str, str]:
        """The text columns that have no term, and why."""
        return {c.name: f"it has only one level, {c.levels[0]!r}" for c in self.features if c.levels and not c.terms}

    @property
    def reference_levels(self) -> dict[str, str]:
        return {c.name: c.levels[0] for c in self.features if len(c.levels) > 1 and not c.keeps_first}

    def checked(self) -> "Schema":
        """Itself, unless it has too many indicators, or a name would stand for two things."""
        check_indicators(sum(len(column.indicated) for column in self.features))
        terms = self.terms
        if "intercept" in terms:
            raise ValueError("column 'intercept' has the name of the constant term; rename it, or name it in exclude")
        for kind, names in (("terms", terms), ("targets", self.targets)):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(
                    f"two {kind} would both be named {repeated[0]!r}; rename a column, or name one in exclude"
                )
        return self

    def without_intercept(self) -> "Schema":
        """The first text column keeps all its levels, as in R. Otherwise its first level would be held at zero."""
        first = next((column for column in self.features if column.kind == "text"), None)
        features = tuple(column._replace(keeps_first=column is first) for column in self.features)
        return replace(self, features=features).checked()

    def __or__(self, other: "Schema") -> "Schema":
        """The schema that holds the levels of both, with this one's order and coding of the columns."""
        theirs = {column.name: column for column in other.features}
        if self._outline() != other._outline():
            raise ValueError(f"the parts have different columns: {self._outline()} and {other._outline()}")
        features = []
        for column in self.features:
            levels = column.in_order({*column.levels, *theirs[column.name].levels})
            if len(levels) > MAX_LEVELS:
                raise ValueError(f"text column {column.name!r} has more than {MAX_LEVELS:,} levels; name it in exclude")
            features.append(column._replace(levels=levels))
        return replace(self, features=tuple(features)).checked()

    def recode(self, X: np.ndarray, wider: "Schema", ones: float = 1.0) -> np.ndarray:
        """Rows in this schema, rewritten in one with more levels. `ones=0` recodes differences of rows."""
        if wider == self:
            return X
        known: dict[tuple[str, str | None], np.ndarray] = {}
        start = 0
        for column in self.features:
            block = X[:, start : start + len(column.terms)]
            start += block.shape[1]
            if column.kind == "text":
                indicators = list(block.T) if column.keeps_first else [ones - block.sum(axis=1), *block.T]
                known.update(zip(((column.name, level) for level in column.levels), indicators, strict=False))
            else:
                known[column.name, None] = block[:, 0]
        keys = [(c.name, level) for c in wider.features for level in (c.indicated if c.kind == "text" else [None])]
        recoded = np.zeros((len(X), len(keys)), order="F")
        for index, key in enumerate(keys):
            recoded[:, index] = known.get(key, 0.0)
        return recoded

    def recode_precision(self, precision: Any, wider: "Schema") -> Any:
        """The relative rounding of X, in all or by column, for the columns of a wider schema."""
        if np.ndim(precision) == 0:
            return precision
        known = dict(zip(self.terms, precision, strict=True))
        return np.array([known.get(term, EXACT) for term in wider.terms])

    def _outline(self) -> str:
        features = ", ".join(sorted(f"{column.name} ({column.kind})" for column in self.features))
        return f"[{features} → {', '.join(self.targets)}]"


def check_indicators(count: int) -> None:
    if count > MAX_COLUMNS:
        raise ValueError(
            f"the text columns need {count:,} indicators or more, and the limit is {MAX_COLUMNS:,}; "
            "name some in exclude"
        )


def merged_schema(first: Schema | None, second: Schema | None) -> Schema | None:
    if first is None or second is None:
        if first is not second:
            raise ValueError("rows with named columns can't be merged with plain arrays")
        return None
    return first | second


@dataclass(frozen=True)
class Omissions:
    """The rows and columns that the fit did not use."""

    rows: int = 0
    cells: Mapping[str, int] = field(default_factory=dict)  # column → its missing cells
    columns: Mapping[str, str] = field(default_factory=dict)  # column → why it was left out
    readings: Sequence[str] = ()  # a sentence for each column whose numbers weren't plain, and for lines skipped

    def __add__(self, other: "Omissions") -> "Omissions":
        cells = Counter(self.cells) + Counter(other.cells)
        return Omissions(
            self.rows + other.rows,
            dict(cells),
            {**self.columns, **other.columns},
            tuple(dict.fromkeys([*self.readings, *other.readings])),
        )

    def notes(self) -> list[str]:
        """One sentence for each thing left out."""
        notes = [f"Left out column {name!r}: {reason}." for name, reason in self.columns.items()]
        notes += self.readings
        if self.rows:
            causes = ", ".join(f"{count:,} in {name!r}" for name, count in Counter(self.cells).most_common())
            notes.append(f"Left out {counted(self.rows, 'row')} with missing values: {causes}.")
        return notes


class Batch(NamedTuple):
    """Some rows of a table, as finite float64 numbers."""

    X: np.ndarray  # (rows, terms), in either memory order
    y: np.ndarray  # (rows, targets)
    weights: np.ndarray | None
    schema: Schema
    omissions: Omissions
    precision: Any = EXACT  # the relative rounding that X came with, in all or by column


def pandas_index(values: Any) -> Any:
    """None for anything but a pandas series or frame."""
    return values.index if hasattr(values, "iloc") else None


def refuse_unlike_indexes(**named_values: Any) -> None:
    """Raise unless all the values that carry a pandas index carry the same one."""
    indexes = [(name, index) for name, values in named_values.items() if (index := pandas_index(values)) is not None]
    for name, index in indexes[1:]:
        first_name, first = indexes[0]
        if not index.equals(first) and not index.astype(object).equals(first.astype(object)):  # dtypes don't count
            raise ValueError(
                f"{name} has another index than {first_name}, or the same index in another order. Take both from the "
                f"same rows, as with {name}.loc[{first_name}.index], or pass {name}.to_numpy() to pair them by position"
            )
