"""Predict from a saved model, one CSV row for each row of the file.

examples:
  gradfit predict model.json new.csv
  gradfit predict model.json new.csv --interval 0.95 --output predictions.csv
"""

import argparse
import csv
import sys
from contextlib import nullcontext
from itertools import islice

import gradfit
from gradfit.cli.arguments import add_file_arguments, given
from gradfit.cli.outputs import check_outputs
from gradfit.files import replacing
from gradfit.text import counted, for_a_spreadsheet, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="from `gradfit fit --save`")
    parser.add_argument("files", metavar="FILE", nargs="+", help="columns are matched by name")
    parser.add_argument("--interval", type=float, metavar="LEVEL", help="add prediction bounds, such as 0.95")
    parser.add_argument("--output", metavar="CSV", help="default: standard output")
    parser.add_argument("--id", metavar="NAME", help="a column to copy into the output")
    parser.add_argument("--unseen", choices=["raise", "nan"], help="what a level that the model lacks does")
    add_file_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    import numpy as np

    from gradfit.data.schema import Schema
    from gradfit.data.tables import Reading, read_as_written

    check_outputs([arguments.output], [arguments.model, *arguments.files])
    model, missing, options = gradfit.load(arguments.model), 0, given(arguments, ("unseen", "encoding", "sheet"))
    # With a word in front, a spreadsheet can't take a user's column name for a formula.
    kinds = ["predicted"] if arguments.interval is None else ["predicted", "lower", "upper"]
    header = [f"{kind}_{printable(target)}" for kind in kinds for target in model.targets]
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
