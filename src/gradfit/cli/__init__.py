"""The `gradfit` command. Each subcommand parses, calls the library and prints; JAX loads only once one runs."""

import argparse
import gc
import inspect
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from gradfit.cli import bench, models, verify
from gradfit.errors import DivergenceError
from gradfit.support.output import printable

# The docstring of the function that runs a command is its help.
_COMMANDS = {
    "demo": (models.add_demo_arguments, models.run_demo),
    "fit": (models.add_fit_arguments, models.run_fit),
    "predict": (models.add_predict_arguments, models.run_predict),
    "verify": (verify.add_verify_arguments, verify.run_verify),
    "bench": (bench.add_bench_arguments, bench.run_bench),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 for success, 1 for a failed check or a fit that didn't converge, 2 for an error."""
    parser = _Parser(prog="gradfit", description="Linear regression by gradient descent.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (add_arguments, run) in _COMMANDS.items():
        summary, _, examples = (inspect.getdoc(run) or "").partition("\n\n")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        add_arguments(command)
        command.set_defaults(run=run)
    parsed = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = parsed.run(parsed)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # as the shell reports SIGPIPE
    except (ValueError, OSError, MemoryError, DivergenceError) as error:
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print(f"gradfit: error: {printable(message or 'out of memory')}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130  # as the shell reports SIGINT


def launch() -> NoReturn:
    """The installed command, which unlike `main` may change the whole process."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # importing JAX makes objects by the million, and next to no garbage
    status = main()
    if "gradfit.data.hosts" in sys.modules or sys.argv[1] in ("verify", "bench"):  # peers or scripts must wind down
        sys.exit(status)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(status)  # all is written; taking JAX apart would add a quarter to a short run


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"gradfit: warning: {printable(str(message))}", file=sys.stderr)
