"""Which columns of a table are the features, the targets and the weights, and what each holds."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from gradfit.data.schema import Column
from gradfit.data.tables.cells import Reader, number
from gradfit.data.tables.columns import detect_kinds
from gradfit.data.tables.formats import column_names, data_names, listing, locate
from gradfit.data.tables.reading import Reading


class Request(NamedTuple):
    """Names as the user gave them. None leaves the choice to the table."""

    targets: list[str] | None
    weights: list[str]  # at most one
    features: list[str] | None

    @property
    def names(self) -> list[str]:
        return [*(self.targets or ()), *self.weights, *(self.features or ())]


class Selection(NamedTuple):
    features: list[Column]
    targets: list[Column]
    weights: list[Column]  # at most one
    date_forms: dict[str, str]
    left_out: dict[str, str]  # column → why
    categorical: set[str]  # as the user named them


def select(request: Request, reading: Reading, first: Reader, readers: Iterable[Reader]) -> Selection:
    """`first` gives the names. `readers` is read until every column's kind is known."""
    names = column_names(first)
    excluded, categorical = (
        {names[at] for at in locate(set(given), names, first)} for given in (reading.exclude, reading.categorical)
    )
    if request.targets is None:
        request = request._replace(
            targets=[_default_target(first, [name for name in data_names(first) if name not in excluded])]
        )
    chosen = [names[column] for column in locate(request.names, names, first)]
    targets = len(request.targets or ())
    outputs = chosen[: targets + len(request.weights)]
    if both := (excluded | categorical) & set(outputs):
        raise ValueError(f"column {min(both)!r} is a target or the weights, so it can't be in exclude or categorical")
    taken = excluded | set(outputs)
    inputs = [name for name in (data_names(first) if request.features is None else chosen) if name not in taken]

    detectors = detect_kinds(readers, inputs + outputs, reading.missing_words)
    for name in outputs:
        if detectors[name].kind == "text" and detectors[name].has_no_numbers:
            raise ValueError(f"column {name!r} is text, but a target or weights must be numbers")
    may_leave = [name for name in inputs if request.features is None and name not in categorical]
    left_out = {name: why for name in may_leave if (why := detectors[name].why_useless())}

    def column(name: str, kind: Literal["number", "date", "text"]) -> Column:
        found = detectors[name]
        return Column(name, kind, order=found.order) if kind == "text" else Column(name, kind, notation=found.notation)

    kept = [name for name in inputs if name not in left_out]
    features = [column(name, "text" if name in categorical else detectors[name].kind or "number") for name in kept]
    numbers = [column(name, "date" if detectors[name].kind == "date" else "number") for name in outputs]
    return Selection(
        features=features,
        targets=numbers[:targets],
        weights=numbers[targets:],
        date_forms={each.name: detectors[each.name].date_form() for each in features + numbers if each.kind == "date"},
        left_out=left_out,
        categorical=categorical,
    )


def _default_target(reader: Reader, names: list[str]) -> str:
    named = [name for name in names if name != "Unnamed: 0"]
    # A number among two names may mean a faulty row of data, and no header at all.
    two_columns = named == ["0", "1"] or (len(named) == 2 and all(number(name) is None for name in named))
    if two_columns or (reader.header is None and reader.width > 1):
        return names[-1]
    raise ValueError(f"name the target, one of the columns of {reader.name}: {listing(names)}")
