"""The commands that make a model or use one: `gradfit fit`, `gradfit predict` and `gradfit demo`."""

import argparse
import csv
import json
import os
import sys
from contextlib import nullcontext
from itertools import islice
from typing import Any

import gradfit
from gradfit.cli.arguments import (
    FILE_OPTIONS,
    add_file_arguments,
    add_table_arguments,
    check_outputs,
    count,
    given,
    image_path,
    protect_inputs,
    save_image,
)
from gradfit.example import RECIPE, X, Y
from gradfit.support.output import aligned, counted, for_a_spreadsheet, printable, replacing

_ROBUST_KINDS = ("HC0", "HC1", "HC2", "HC3")
_FOLDS = 5


def add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="FILE", nargs="*", help="CSV, TSV, Parquet, a workbook or .npy; several are one table"
    )
    add_table_arguments(parser)
    add = parser.add_argument_group("the problem").add_argument
    add("--no-intercept", dest="intercept", action="store_false", help="fit through the origin")
    add("--l1", type=_strength, help="the lasso's penalty: a number, one for each slope as in 1,0,2, or cv")
    add("--l2", type=_strength, help="the ridge's penalty, in the same ways")
    add("--folds", type=_folds, help="for cv: a count (default: 5), or a column whose labels are the folds")
    add("--bounds", type=_bounds, metavar="LOWER:UPPER", help="on the slopes, as in 0: or --bounds=-1:1")
    standardized = "penalise the slopes of standardized columns (default: only with cv)"
    add("--standardize", action=argparse.BooleanOptionalAction, help=standardized)
    add("--loss", choices=["squared", "huber", "absolute"])
    add("--threshold", type=float, help="of the Huber loss, in the target's units (default: from the data)")
    add("--quantile", type=float, metavar="Q", help="fit this quantile, such as 0.9")
    add = parser.add_argument_group("the descent").add_argument
    add("--method", help="auto (default), gd, momentum, nesterov, cg, adam, lbfgs, sgd, svrg, normal or qr")
    add("--learning-rate", type=float, metavar="RATE", help="default: from the curvature")
    add("--momentum", type=float, help="default: from the curvature")
    add("--precondition", choices=["none", "scale", "whiten"])
    add("--batch-size", type=count, metavar="ROWS")
    add("--count", choices=["epochs", "batches"], help="what a step is (default: an epoch)")
    add("--sampling", choices=["shuffle", "replace", "ordered"], help="how batches are drawn (default: shuffle)")
    add("--average", type=count, metavar="FIRST", help="return the mean of the iterates from this update on")
    add("--validation", metavar="FILE", help="other rows, for --stop validation and the saved history")
    add("--no-compress", dest="compress", action="store_false", help="every step reads all the rows")
    add(
        "--stop", choices=["error", "cost_change", "validation"], help="what --tol bounds (default: the relative error)"
    )
    add("--tol", type=float, help="default: 1e-10; 0 runs exactly --max-steps steps")
    add("--max-steps", type=count, metavar="STEPS")
    add("--theta0", type=_start, metavar="START", help="'random', or numbers as in --theta0=-1,2")
    add("--seed", type=count)
    add("--device", help="cpu or gpu")
    add("--dtype", choices=["float64", "float32"])
    add = parser.add_argument_group("the output").add_argument
    kinds = "heteroskedasticity-robust standard errors: HC0, HC1 (default), HC2 or HC3"
    add("--robust", nargs="?", const=True, default=False, metavar="KIND", help=kinds)
    add("--level", type=float, default=0.95, help="of the confidence intervals (default: 0.95)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", metavar="IMAGE", help="save a figure of the fit")
    add("--table", metavar="CSV", help="save the regression table")
    add("--save", metavar="MODEL", help="save the model for `gradfit predict`")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: on a terminal")
    add = parser.add_argument_group(
        "several processes, each with its own files; process 0 gives the output"
    ).add_argument
    add("--distributed", action="store_true", help="under Slurm this is all it takes")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--processes", type=count, metavar="COUNT")
    add("--process-id", type=count, metavar="ID")


def run_fit(arguments: argparse.Namespace) -> int:
    """Fit a table and print the regression.

    examples:
      gradfit fit houses.csv --target price
      gradfit fit sales-*.parquet --target sales --features tv radio --robust HC3 --save model.json
      gradfit fit wide.csv --target y --l1 cv --plot path.png
      gradfit fit data.txt --method gd --learning-rate 0.01 --stop cost_change --tol 1e-5 --plot fit.png
    """
    from gradfit.options import DEFAULTS

    cluster = (arguments.coordinator, arguments.processes, arguments.process_id)
    arguments.distributed |= cluster != (None, None, None)
    arguments.loss = _loss(arguments)
    options = {"history": bool(arguments.plot), **given(arguments, DEFAULTS)}
    if arguments.distributed:
        found, is_first = _fit_together(arguments, cluster, options)
    else:
        _prepare(arguments, is_first=True)
        if not arguments.files:
            raise ValueError("name a FILE to fit")
        found, is_first = _fit(arguments.files, options, arguments.folds), True
    path, model = (None, found) if isinstance(found, gradfit.Model) else (found, found.best)
    is_finished = model.status in ("converged", "cost_change", "validation") or arguments.tol == 0
    if is_first:
        summary = model.summary(arguments.robust, arguments.level)
        chosen: dict[str, Any] = {}
        if path is not None:
            chosen = {path.penalty: path.best_value, "standardized": path.standardized}
            again = f"--{path.penalty} {path.best_value!r}{' --standardize' * path.standardized}"
            summary.notes.append(
                f"{path.penalty} = {path.best_value:.6g}{' on standardized columns' * path.standardized}, "
                f"chosen on {len(path.scores)} folds. To repeat this fit, give {again}."
            )
        if arguments.table:
            summary.to_csv(arguments.table)
        if arguments.save:
            model.save(arguments.save)
        print(json.dumps(summary.to_dict() | chosen, indent=2) if arguments.json else summary)
        for note in model.omissions.notes() if arguments.json else []:
            print(f"gradfit: {printable(note)}", file=sys.stderr)
        if arguments.plot and path is not None:
            save_image(gradfit.plot.path(path), arguments.plot)
        elif arguments.plot:
            files = None if arguments.distributed else arguments.files  # this process has only some of the rows
            figure = gradfit.plot.overview(model, files, **given(arguments, ("weights", "l2", "loss")))
            save_image(figure, arguments.plot)
    return 0 if is_finished else 1


def _prepare(arguments: argparse.Namespace, is_first: bool) -> None:
    """Settle which files are read and written, before the fit."""
    word = arguments.robust
    if isinstance(word, str) and word not in _ROBUST_KINDS:  # as in `--robust data.csv`
        if not os.path.isfile(os.path.expanduser(word)):
            raise ValueError(f"{word!r} after --robust is neither a file nor one of {', '.join(_ROBUST_KINDS)}")
        arguments.robust, arguments.files = True, [word, *arguments.files]
    if is_first and arguments.plot:
        arguments.plot = image_path(arguments.plot)
    check = check_outputs if is_first else protect_inputs  # process 0 may share this one's folders
    check([arguments.table, arguments.save, arguments.plot], [*arguments.files, *filter(None, [arguments.validation])])


def _fit_together(arguments: argparse.Namespace, cluster: Any, options: dict[str, Any]) -> tuple[Any, bool]:
    """The model or the path, and whether this process gives the output."""
    from gradfit.data import hosts

    stdout = os.dup(1)
    os.dup2(2, 1)  # JAX's transport prints greetings, which would spoil the JSON
    try:
        is_first = hosts.connect(*cluster) == 0
        try:
            _prepare(arguments, is_first)
        except (ValueError, OSError) as error:
            hosts.fail_everywhere(error)
        return _fit(arguments.files or None, options, arguments.folds), is_first
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _fit(files: Any, options: dict[str, Any], folds: int | str | None) -> Any:
    """A model, or with a penalty of cv a path."""
    varied = [name for name in ("l1", "l2") if options.get(name) == "cv"]
    if len(varied) > 1:
        raise ValueError("only one of --l1 and --l2 can be cv")
    if not varied:
        if folds is not None:
            raise ValueError("--folds applies only to --l1 cv and --l2 cv")
        return gradfit.fit(files, **options)
    others = {name: value for name, value in options.items() if name not in (*varied, "history")}
    return gradfit.path(
        files, penalty="l1" if "l1" in varied else "l2", folds=_FOLDS if folds is None else folds, **others
    )


def _loss(arguments: argparse.Namespace) -> Any:
    if arguments.quantile is not None:
        if arguments.loss or arguments.threshold is not None:
            raise ValueError("--quantile sets the loss, so leave out --loss and --threshold")
        return gradfit.quantile(arguments.quantile)
    if arguments.threshold is None:
        return arguments.loss
    if arguments.loss != "huber":
        raise ValueError("--threshold applies only to --loss huber")
    return gradfit.huber(arguments.threshold)


def _strength(text: str) -> str | float | list[float]:
    return text if text == "cv" else _numbers(text)


def _numbers(text: str) -> float | list[float]:
    return [float(value) for value in text.split(",")] if "," in text else float(text)


def _bounds(text: str) -> tuple[Any, Any]:
    lower, upper = (_numbers(side) if side else None for side in text.split(":"))
    return lower, upper


def _folds(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _start(text: str) -> str | list[float]:
    return text if text.isalpha() else [float(value) for value in text.split(",")]


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="from `gradfit fit --save`")
    parser.add_argument("files", metavar="FILE", nargs="+", help="columns are matched by name")
    parser.add_argument("--interval", type=float, metavar="LEVEL", help="add prediction bounds, such as 0.95")
    parser.add_argument("--output", metavar="CSV", help="default: standard output")
    parser.add_argument("--id", metavar="NAME", help="a column to copy into the output")
    parser.add_argument("--unseen", choices=["raise", "nan"], help="what a level that the model lacks does")
    add_file_arguments(parser)


def run_predict(arguments: argparse.Namespace) -> int:
    """Predict from a saved model, one CSV row for each row of the file.

    examples:
      gradfit predict model.json new.csv
      gradfit predict model.json new.csv --interval 0.95 --output predictions.csv
    """
    import numpy as np

    from gradfit.data.schema import Schema
    from gradfit.data.tables import Reading, read_as_written

    check_outputs([arguments.output], [arguments.model, *arguments.files])
    model, missing, options = gradfit.load(arguments.model), 0, given(arguments, ("unseen", *FILE_OPTIONS))
    kinds = ["predicted"] if arguments.interval is None else ["predicted", "lower", "upper"]
    header = [for_a_spreadsheet(f"{kind}_{target}") for kind in kinds for target in model.targets]
    row, ids = ",".join(["%r"] * len(header)) + "\n", None
    if arguments.id is not None:
        ids = read_as_written(arguments.files, arguments.id, model.schema or Schema((), ()), Reading.of(options))
        header.insert(0, for_a_spreadsheet(arguments.id))
    with replacing(arguments.output) if arguments.output else nullcontext(sys.stdout) as file:
        writer = csv.writer(file, lineterminator="\n")
        for index, batch in enumerate(model.predict_in_batches(arguments.files, arguments.interval, **options)):
            values = np.column_stack([batch] if arguments.interval is None else batch)
            missing += int(np.isnan(values[:, 0]).sum())
            text = (row * len(values) % tuple(values.ravel().tolist())).replace("nan", "NaN")
            own_ids = ids and [*map(for_a_spreadsheet, islice(ids, len(values)))]
            if not index:  # only now, so that a file that can't be read prints nothing
                writer.writerow(header)
            if own_ids is None:
                file.write(text)
            else:
                writer.writerows([name, *line.split(",")] for name, line in zip(own_ids, text.split(), strict=True))
    if missing:
        cause = "a missing value or an unseen level" if arguments.unseen == "nan" else "a missing value"
        print(f"gradfit: predicted NaN for {counted(missing, 'row')} with {cause}", file=sys.stderr)
    return 0


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", metavar="IMAGE", default="gradfit-demo.png", help="default: gradfit-demo.png")


def run_demo(arguments: argparse.Namespace) -> int:
    """Fit the ten-point example three ways, and draw the descent.

    examples:
      gradfit demo
      gradfit demo --plot descent.pdf
    """
    image = image_path(arguments.plot)
    models = {
        "textbook recipe": gradfit.fit(X, Y, history=True, **RECIPE),
        "default": gradfit.fit(X, Y),
        "normal equation": gradfit.fit(X, Y, method="normal"),
    }
    columns = [["", "intercept", "slope", "cost", "steps", "status", "estimated error"]]
    for name, model in models.items():
        numbers = [f"{value:.8f}" for value in (*model.theta, model.cost)]
        columns.append([name, *numbers, str(model.steps), model.status, f"{model.error:.0e}"])
    print(aligned(list(zip(*columns, strict=True))))
    print("\nThe recipe stops once the cost changes little, while its intercept still has the wrong sign.")
    print("The default stops on a bound on the error in theta.")
    save_image(gradfit.plot.overview(models["textbook recipe"], X, Y), image)
    print(f"Saved {image}")
    return 0
