"""A workbook's sheet as CSV, so that it is read just as a text file is."""

import csv
import re
import zipfile
from contextlib import suppress
from datetime import timedelta
from functools import reduce
from io import StringIO
from typing import Any

from gradfit.data.tables.cells import label

_SPARE_CELLS = 2_000_000  # in a sheet's rectangle, beyond one for each byte that describes it


def sheet_as_csv(path: str, sheet: str | int | None) -> bytes:
    """Each line has the number of its row."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            chosen = _sheet(book, path, _sheet_name(book, path, sheet))
            text = StringIO("\n" * (chosen.start or (0,))[0])
            text.seek(0, 2)
            csv.writer(text, lineterminator="\n").writerows(map(_sheet_cell, row) for row in chosen.to_python())
    except (CalamineError, OSError) as error:
        raise ValueError(f"can't read {path} as a workbook: {error}") from None
    return text.getvalue().encode()


def _sheet_name(book: Any, path: str, sheet: str | int | None) -> str:
    names: list[str] = book.sheet_names
    if sheet is None:
        visible = [each.name for each in book.sheets_metadata if each.visible == type(each.visible).Visible]
        found = [name for name in visible if _sheet(book, path, name).height] or visible[:1]
    elif isinstance(sheet, int):
        found = names[sheet : sheet + 1]
    else:
        found = [name for name in names if label(name).casefold() == label(sheet).casefold()]
    if len(found) != 1:
        problem = "several sheets" if sheet is None else f"no sheet {sheet!r}"
        raise ValueError(f"{path} has {problem}; set sheet to one of {', '.join(map(repr, names))}")
    return found[0]


def _sheet(book: Any, path: str, name: str) -> Any:
    """A sheet is loaded as one rectangle, which a single far cell can make vast. So that is looked for first."""
    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as archive:
        cells = archive.read(f"xl/worksheets/sheet{book.sheet_names.index(name) + 1}.xml")
        most, stated = len(cells) + _SPARE_CELLS, re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', cells)
        if stated and _area([stated.groups()]) > most:
            filled = re.findall(rb'<c r="([A-Z]+)(\d+)"[^>/]*>', cells)  # the stated size counts mere formatting too
            if filled and (area := _area(filled)) > most:
                raise ValueError(
                    f"{path}: sheet {name!r} spans {area:,} cells, nearly all empty; "
                    f"delete the stray ones, such as {b''.join(filled[-1]).decode()}"
                )
    return book.get_sheet_by_name(name, load_merged_cells=False)


def _area(places: list[Any]) -> int:
    """From A1 to the furthest of these columns and rows."""
    letters = max((column for column, _ in places), key=lambda column: (len(column), column))
    return reduce(lambda count, letter: 26 * count + letter - 64, letters, 0) * max(int(row) for _, row in places)


def _sheet_cell(value: Any) -> str:
    return label(value / timedelta(days=1) if isinstance(value, timedelta) else value)
