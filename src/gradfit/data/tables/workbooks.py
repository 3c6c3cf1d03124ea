"""A workbook's sheet as CSV, so that its header and its cells are read by the same rules as any file's."""

import csv
from datetime import timedelta
from io import StringIO
from typing import Any

from gradfit.data.tables.cells import label

EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def as_csv(path: str, sheet: str | int | None) -> bytes:
    """Each line has the number of its row."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            chosen = book.get_sheet_by_name(_sheet_name(book, path, sheet), load_merged_cells=False)
            text = StringIO("\n" * (chosen.start or (0,))[0])
            text.seek(0, 2)
            csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in chosen.to_python())
    except (CalamineError, OSError) as error:
        raise ValueError(f"can't read {path} as a workbook: {error}") from None
    return text.getvalue().encode()


def _sheet_name(book: Any, path: str, sheet: str | int | None) -> str:
    names: list[str] = book.sheet_names
    if sheet is None:
        found = [name for name in names if book.get_sheet_by_name(name, load_merged_cells=False).height] or names[:1]
    elif isinstance(sheet, int):
        found = names[sheet : sheet + 1]
    else:
        found = [name for name in names if label(name).casefold() == label(sheet).casefold()]
    if len(found) != 1:
        problem = "several sheets" if sheet is None else f"no sheet {sheet!r}"
        raise ValueError(f"{path} has {problem}; set sheet to one of {', '.join(map(repr, names))}")
    return found[0]


def _cell(value: Any) -> str:
    return label(value / timedelta(days=1) if isinstance(value, timedelta) else value)
