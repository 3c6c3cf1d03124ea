"""Time gradfit beside its peers, check every answer, and print Markdown tables."""

import argparse
import importlib
import os

from bench.report import machine, markdown, write_into_docs

SUITES = (
    "scripts",
    "dense",
    "sparse",
    "research",
    "stochastic",
    "lasso",
    "robust",
    "crossover",
    "nist",
    "verify",
    "interfaces",
    "commands",
    "scale",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (the default), or gpu")
    parser.add_argument("--write", action="store_true", help="replace the tables in docs/timings.md")
    parser.add_argument("--quick", action="store_true", help="leave out the slow peers and the largest inputs")
    parser.add_argument("--device", default="gpu", help="for the gpu suite; cpu tries it out, best with --quick")
    arguments = parser.parse_args()
    os.environ["GRADFIT_CACHE"] = "0"  # so that a first call compiles
    if unknown := set(arguments.suites) - {*SUITES, "gpu"}:
        parser.error(f"no such suite: {', '.join(unknown)}")
    for suite in arguments.suites or SUITES:
        for name, rows in importlib.import_module(f"bench.{suite}").run(arguments).items():
            print(f"## {name}\n\n{markdown(rows)}\n", flush=True)
            if arguments.write:
                write_into_docs(name, markdown(rows))
    print(machine())
    if arguments.write:
        write_into_docs("machine", machine())


main()
