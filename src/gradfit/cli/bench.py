"""`gradfit bench`: comparisons on a grid of synthetic data, timed now or loaded from a file."""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gradfit
from gradfit.cli.arguments import check_outputs, count, defined, given, image_path, save_image
from gradfit.support.output import replacing

if TYPE_CHECKING:
    from gradfit.studies.compare.results import Comparison

_DATA_OPTIONS = ("noise", "seed")
_TIMING_OPTIONS = ("tol", "repeats", "seeds", "compress", "both_forms", "time_limit", "max_steps", "device")
_COMPARE_OPTIONS = ("methods", "solvers", *_TIMING_OPTIONS)
_GRID: dict[str, Any] = {"features": [10], "rows": [10_000, 100_000, 1_000_000], "condition": [1.0]}
_PANELS_ACROSS = 3


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the data, in every combination").add_argument
    add("--rows", type=count, nargs="+", metavar="M", help="default: 1e4 1e5 1e6")
    add("--features", type=count, nargs="+", metavar="N", help="default: 10")
    add("--condition", type=float, nargs="+", metavar="C", help="of X; the Hessian's is its square (default: 1)")
    add("--noise", type=float, help="default: 1")
    add("--seed", type=count, help="of the true θ and the rows")
    add("--seeds", type=count, metavar="COUNT", help="repeat on this many draws of the rows")

    add = parser.add_argument_group("the timing").add_argument
    add("--methods", nargs="+", metavar="METHOD", help="names, or SCRIPT:NAME (default: auto gd momentum cg normal qr)")
    add("--solvers", nargs="+", metavar="SCRIPT:NAME", help="your functions of (X, y) that return theta")
    add("--no-compress", dest="compress", action="store_false", default=None, help="every step reads all the rows")
    add("--both-forms", action="store_true", default=None, help="time steps on compressed rows and on all the rows")
    add("--tol", type=float, help="the relative error to reach (default: 1e-8)")
    add("--repeats", type=count, help="warm runs for each seed (default: 3)")
    add("--time-limit", type=float, metavar="SECONDS", help="after which a run takes no more steps (default: 60)")
    add("--max-steps", type=count, metavar="COUNT", help="the most steps in a run")
    add("--device", help="cpu (default) or gpu, where the data is made before any timing")

    add = parser.add_argument_group("the results").add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--save", metavar="JSON", help="write the JSON to a file")
    add("--load", metavar="JSON", help="show these results again, and time nothing")
    add("--plot", metavar="IMAGE", help="save a figure")
    add(
        "--figure",
        choices=["scaling", "conditioning", "progress"],
        help="time against size, steps against the condition number, or error against time "
        "(default: the first for which there are several points)",
    )


def run_bench(arguments: argparse.Namespace) -> int:
    """Time descent against the normal equation and QR on synthetic data.

    examples:
      gradfit bench
      gradfit bench --rows 1e6 --methods gd cg normal --both-forms --seeds 5 --plot progress.png
      gradfit bench --rows 1e4 --condition 3 10 30 --methods gd momentum cg --plot steps.png
      gradfit bench --rows 40000 --features 500 1000 2000 --methods cg normal --save times.json
      gradfit bench --rows 1e4 --condition 10 --methods gd cg mine.py:optimizer --solvers mine.py:lsqr
      gradfit bench --load times.json --plot scaling.pdf
    """
    if arguments.figure and not arguments.plot:
        raise ValueError("--figure chooses what --plot draws, so add --plot IMAGE")
    image = arguments.plot and image_path(arguments.plot)
    scripts = [place.rpartition(":")[0] for place in (arguments.methods or []) + (arguments.solvers or [])]
    check_outputs([image, arguments.save], [arguments.load] if arguments.load else scripts)
    comparisons = []
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):  # a script's prints would spoil the JSON
        for comparison in _loaded(arguments) if arguments.load else _measured(arguments):
            comparisons.append(comparison)
            if not arguments.json:
                print(comparison, end="\n\n", flush=True)
    report = json.dumps([comparison.to_dict() for comparison in comparisons], indent=2)
    if arguments.json:
        print(report)
    if arguments.save:
        with replacing(arguments.save) as file:
            print(report, file=file)
    if image:
        save_image(_figure(comparisons, arguments.figure), image)
    return 0


def _measured(arguments: argparse.Namespace) -> Iterator["Comparison"]:
    from gradfit.data.devices import find_device
    from gradfit.studies.compare import fits_in_memory, size_in_bytes

    options = {"device": "cpu", **given(arguments, _COMPARE_OPTIONS)}
    scripts: dict[str, dict[str, Any]] = {}
    for kind in options.keys() & {"methods", "solvers"}:
        options[kind] = {
            place: defined(place, scripts, kind == "solvers") if ":" in place or kind == "solvers" else place
            for place in options[kind]
        }
    device, grid = find_device(options["device"]), _GRID | given(arguments, _GRID)
    datasets = [
        gradfit.synthetic(rows, features, condition=condition, **given(arguments, _DATA_OPTIONS))
        for features, rows, condition in itertools.product(grid["features"], grid["rows"], grid["condition"])
    ]
    largest = max(datasets, key=size_in_bytes)
    if not fits_in_memory(largest, device):
        raise ValueError(
            f"{largest.rows:,} × {largest.features:,} takes {size_in_bytes(largest) / 1e9:,.0f} GB, which won't fit "
            "in memory; gradfit.fit(gradfit.synthetic(...)) streams data of any size"
        )
    for data in datasets:
        yield gradfit.compare(data, **options)


def _loaded(arguments: argparse.Namespace) -> list["Comparison"]:
    if given(arguments, (*_GRID, *_DATA_OPTIONS, *_COMPARE_OPTIONS)):
        raise ValueError("--load times nothing, so leave out the options of the data and the timing")
    try:
        saved = json.loads(Path(arguments.load).read_bytes())
        return [
            gradfit.Comparison.from_dict(each) for each in (saved if saved and isinstance(saved, list) else [saved])
        ]
    except ValueError as error:
        raise ValueError(f"can't load {arguments.load}: {error}") from None


def _figure(comparisons: list["Comparison"], kind: str | None) -> Any:
    from gradfit.plot.canvas import Figure

    has_sizes = len({(each.rows, each.features) for each in comparisons}) > 1
    kind = kind or ("scaling" if has_sizes else "conditioning" if len(comparisons) > 1 else "progress")
    if kind == "scaling":
        return gradfit.plot.scaling(comparisons)
    if kind == "conditioning":
        has_steps = any(timing.takes_steps for timing in comparisons[0])
        return gradfit.plot.conditioning(comparisons, show="steps" if has_steps else "seconds", theory=has_steps)
    if len(comparisons) == 1:
        return gradfit.plot.progress(comparisons[0])
    across = min(len(comparisons), _PANELS_ACROSS)
    down = math.ceil(len(comparisons) / across)
    figure = Figure(4.4 * across, 4.2 * down)
    for place, comparison in enumerate(comparisons, start=1):
        gradfit.plot.progress(comparison, ax=figure.add_subplot(down, across, place))
    return figure
