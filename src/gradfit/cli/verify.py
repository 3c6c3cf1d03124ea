"""Check autodiff against the hand-derived derivatives and finite differences.

examples:
  gradfit verify
  gradfit verify houses.csv --target price --dtype float32
  gradfit verify --gradient mine.py:gradient
"""

import argparse
import runpy
from collections.abc import Callable
from typing import Any

import gradfit
from gradfit import example
from gradfit.cli.arguments import TABLE_OPTIONS, add_table_arguments, count, given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="*", help="default: the ten-point example")
    parser.add_argument("--gradient", metavar="SCRIPT:NAME", help="your function of (theta, X, y), to check too")
    parser.add_argument("--cost", metavar="SCRIPT:NAME", help="your JAX function of (theta, X, y), in place of ours")
    parser.add_argument("--l2", type=float, help="the penalty on the slopes")
    parser.add_argument("--dtype", choices=["float64", "float32"])
    parser.add_argument("--seed", type=count, help="for the points at which to check")
    add_table_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    X, y = (arguments.files, None) if arguments.files else ([[x] for x in example.X], example.Y)
    functions: dict[str, Any] = {
        name: _function(place) for name, place in given(arguments, ("gradient", "cost")).items()
    }
    report = gradfit.verify(X, y, **functions, **given(arguments, (*TABLE_OPTIONS, "l2", "dtype", "seed")))
    print(report)
    return 0 if report.ok else 1


def _function(place: str) -> Callable[..., Any]:
    script, _, name = place.rpartition(":")
    if not script:
        raise ValueError(f"name a function as SCRIPT:NAME, such as mine.py:gradient; not {place!r}")
    try:
        function = runpy.run_path(script).get(name)
    except Exception as error:
        raise ValueError(f"running {script} raised {error!r}") from None
    if not callable(function):
        raise ValueError(f"{script} defines no function {name!r}")
    return function
