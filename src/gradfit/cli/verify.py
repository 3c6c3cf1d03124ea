"""`gradfit verify`: checks of derivatives, which may come from the user's own script."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import Any

import gradfit
from gradfit import example
from gradfit.cli.arguments import (
    TABLE_OPTIONS,
    add_table_arguments,
    check_outputs,
    count,
    defined,
    given,
    image_path,
    save_image,
)

_FUNCTIONS = ("gradient", "hessian", "cost", "loss")


def add_verify_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="*", help="default: the ten-point example")
    parser.add_argument("--no-data", action="store_true", help="your functions take the parameters alone")
    add = parser.add_argument_group("from your script").add_argument
    add("--gradient", metavar="SCRIPT:NAME", help="your function of (theta, X, y)")
    add("--hessian", metavar="SCRIPT:NAME", help="likewise")
    add("--cost", metavar="SCRIPT:NAME", help="your function of (theta, X, y), in place of ours")
    add("--params", metavar="SCRIPT:NAME", help="an example of theta, as any pytree")
    add("--points", metavar="SCRIPT:NAME", help="the values of theta to check at")
    add = parser.add_argument_group("our cost").add_argument
    add("--no-intercept", dest="intercept", action="store_false", help="theta holds only the slopes")
    add("--l2", type=float, help="the penalty on the slopes")
    add("--loss", help="squared (default), huber, or SCRIPT:NAME for a JAX function of the residuals")
    add_table_arguments(parser)
    add = parser.add_argument_group("the checks").add_argument
    add("--dtype", choices=["float64", "float32"])
    add("--seed", type=count, help="for the points at which to check")
    add("--tables", action="store_true", help="also print every entry of every check")
    add("--json", action="store_true", help="print JSON instead")
    add("--plot", metavar="IMAGE", help="save a figure of the error against the step size")


def run_verify(arguments: argparse.Namespace) -> int:
    """Check your derivatives, or the hand-derived ones, against autodiff and finite differences.

    examples:
      gradfit verify
      gradfit verify houses.csv --target price --l2 0.1 --gradient mine.py:gradient --hessian mine.py:hessian
      gradfit verify --cost mine.py:cost --gradient mine.py:gradient --params mine.py:params --json
    """
    if arguments.no_data and arguments.files:
        raise ValueError("--no-data passes your functions no data, so name no file")
    data: Any = (arguments.files,) if arguments.files else ([[x] for x in example.X], example.Y)
    if arguments.no_data:
        data = ()
    options = given(arguments, (*TABLE_OPTIONS, "intercept", "l2", "loss", "dtype", "seed"))
    places = given(arguments, (*_FUNCTIONS, "params", "points"))
    if ":" not in places.get("loss", ":"):
        del places["loss"]
    image = arguments.plot and image_path(arguments.plot)
    check_outputs([image], [*arguments.files, *(place.rpartition(":")[0] for place in places.values())])
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):  # a script's prints would spoil the JSON
        scripts: dict[str, dict[str, Any]] = {}
        options |= {name: defined(place, scripts, name in _FUNCTIONS) for name, place in places.items()}
        report = gradfit.verify(*data, **options)
        figure = gradfit.plot.verify(report) if image and report.checks else None
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    if arguments.tables and not arguments.json:
        print(f"\n{report.tables()}")
    if figure:
        save_image(figure, image)
    return 0 if report.ok else 1
