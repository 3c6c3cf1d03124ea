"""Arguments that several commands share: the table to read, and the files to write.

Outputs are checked before the work, so that a slip costs neither the run nor a file.
"""

import argparse
import io
import itertools
import os
import runpy
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from gradfit.support.output import drafting, writable

FILE_OPTIONS = ("encoding", "sheet", "lines", "decimal")
TABLE_OPTIONS = ("target", "features", "weights", "missing", "categorical", "exclude", "na", *FILE_OPTIONS)


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the table")
    group.add_argument("--target", metavar="NAME", action="append", help="the column to predict; repeat for several")
    group.add_argument(
        "--features", metavar="NAME", nargs="+", help="the columns to use, with spaces between (default: all others)"
    )
    group.add_argument("--weights", metavar="NAME", help="a column of row weights")
    group.add_argument("--missing", choices=["drop", "level", "raise"], help="what an empty cell does (default: drop)")
    group.add_argument("--categorical", metavar="NAME", nargs="+", help="columns to take as levels, whatever they hold")
    group.add_argument("--exclude", metavar="NAME", nargs="+", help="columns to leave out")
    group.add_argument(
        "--na", metavar="WORD", nargs="*", help="the words for a missing cell, in place of NA and the like"
    )
    add_file_arguments(group)


def add_file_arguments(group: Any) -> None:
    group.add_argument("--encoding", metavar="NAME", help="of text that isn't UTF-8, such as cp1252 or utf-16")
    group.add_argument("--sheet", metavar="NAME", help="of a workbook that has several")
    group.add_argument("--lines", type=_lines, metavar="FIRST:LAST", help="that are the table, with its header")
    group.add_argument("--decimal", choices=[",", "."], metavar="MARK", help="a comma or a point, if there is doubt")


def _lines(text: str) -> tuple[int | None, int | None]:
    first, last = (int(end) if end else None for end in text.split(":"))
    return first, last


def given(arguments: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """The options that the user set; the library holds the defaults."""
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


def count(text: str) -> int:
    """A whole number, which may be written as 1e6."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def defined(place: str, scripts: dict[str, dict[str, Any]], is_function: bool) -> Any:
    """Each script runs once."""
    script, _, name = place.rpartition(":")
    if not script:
        raise ValueError(f"name it as SCRIPT:NAME, such as mine.py:gradient; not {place!r}")
    if script not in scripts:
        try:
            scripts[script] = runpy.run_path(script)
        except Exception as error:
            raise ValueError(f"running {script} raised {error!r}") from None
    value = scripts[script].get(name)
    if value is None or (is_function and not callable(value)):
        raise ValueError(f"{script} defines no {'function' if is_function else 'value'} {name!r}")
    return value


def check_outputs(outputs: Sequence[str | None], inputs: Sequence[str] = ()) -> None:
    targets = [writable(output) for output in outputs if output]
    for first, second in itertools.combinations(targets, 2):
        # Some file systems ignore letter case, and files that don't exist yet can't show whether this one does.
        if str(first).casefold() == str(second).casefold() or _is_same_file(first, second):
            raise ValueError(f"two outputs would overwrite each other in {first}; give each its own file")
    protect_inputs(outputs, inputs)


def protect_inputs(outputs: Sequence[str | None], inputs: Sequence[str]) -> None:
    for output in filter(None, outputs):
        if any(_is_same_file(output, os.path.expanduser(name)) for name in inputs):  # as the readers take a name
            raise ValueError(f"writing to {output} would overwrite an input")


def image_path(name: str) -> str:
    """The file that matplotlib would write for this name. Raises if it can't write that format."""
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    if not Path(name).suffix.strip(".") and not os.path.isdir(name):
        name = f"{name.rstrip('.')}.{rcParams['savefig.format']}"
    writable(name)
    trial = Figure((1, 1))  # only a trial shows whether a format has what it needs, such as LaTeX
    trial.suptitle("trial")
    try:
        trial.savefig(io.BytesIO(), format=Path(name).suffix[1:])
    except Exception as error:
        raise ValueError(f"can't write to {name}: {error}") from None
    return name


def save_image(figure: Any, path: str) -> None:
    # Given the draft's name in place of an open file, some formats would record it as their title.
    with drafting(path) as draft, open(draft, "wb") as file:
        figure.savefig(file, format=draft.suffix[1:])


def _is_same_file(first: str | Path, second: str | Path) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
