"""What reaches the user: text for a terminal or a spreadsheet, a progress bar, and files that are written whole."""

import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it can't steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def for_a_spreadsheet(text: str) -> str:
    """With an apostrophe before whatever would run as a formula, also in a spreadsheet that splits at semicolons."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]?\d+(\.\d+)?", text)
    return re.sub(r';(?=[\s"]*[-=+@])', ";'", printable(f"'{text}" if is_formula else text))


def number(value: float, digits: int) -> str:
    return "-" if math.isnan(value) else f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    """As in "1 row" and "2,000 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def aligned(table: Sequence[Sequence[str]]) -> str:
    """The first column to the left, the others to the right."""
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


@contextmanager
def progress_bar(wanted: bool | None, unit: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yields `report(done, note)`. Left at None, the bar appears after a second, and only on a terminal."""
    if not (sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted):
        yield lambda done, note: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=f" {unit}", unit_scale=True, delay=0 if wanted else 1, leave=False) as bar:

        def report(done: int, note: str) -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(done - bar.n)

        yield report


def writable(path: str | os.PathLike[str]) -> Path:
    """The file that a write to `path` would replace, behind any links. Raises if it can't be replaced."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise ValueError(f"can't write to {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise ValueError(f"can't write to {path}: its folder doesn't exist")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise PermissionError(f"can't write to {path}: it or its folder is read-only")
    return target


@contextmanager
def drafting(path: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty file with the extension of `path`, which takes its place only when the block ends without an error."""
    target = writable(path)
    draft = target.with_name(f".gradfit-{os.urandom(6).hex()}{Path(path).suffix}")
    draft.touch(exist_ok=False)
    try:
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        with open(draft, "ab") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """The draft of `path`, open for text."""
    with drafting(path) as draft, open(draft, "w", encoding="utf-8", newline="") as file:
        yield file
