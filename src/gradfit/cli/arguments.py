"""Arguments that several commands share."""

import argparse
from collections.abc import Collection
from typing import Any

TABLE_OPTIONS = ("target", "features", "weights", "missing", "categorical", "exclude", "na", "encoding", "sheet")


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the table")
    group.add_argument("--target", metavar="NAME", action="append", help="the column to predict; repeat for several")
    group.add_argument(
        "--features", metavar="NAME", nargs="+", help="the columns to use, with spaces between (default: all others)"
    )
    group.add_argument("--weights", metavar="NAME", help="a column of row weights")
    group.add_argument("--missing", choices=["drop", "raise"], help="what an empty cell does (default: drop)")
    group.add_argument("--categorical", metavar="NAME", nargs="+", help="columns to take as levels, whatever they hold")
    group.add_argument("--exclude", metavar="NAME", nargs="+", help="columns to leave out")
    group.add_argument(
        "--na", metavar="WORD", nargs="*", help="the words for a missing cell, in place of NA and the like"
    )
    add_file_arguments(group)


def add_file_arguments(group: Any) -> None:
    group.add_argument("--encoding", metavar="NAME", help="of text that isn't UTF-8, such as cp1252 or utf-16")
    group.add_argument("--sheet", metavar="NAME", help="of a workbook that has several")


def given(arguments: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """The options that the user set; the library holds the defaults."""
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


def count(text: str) -> int:
    """A whole number, which may be written as 1e6."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))
