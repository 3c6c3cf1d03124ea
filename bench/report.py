"""Results as Markdown, and their places in docs/."""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import threadpoolctl

TIMINGS = Path(__file__).parent.parent / "docs/timings.md"


def seconds(value):
    return f"{float(f'{1000 * value:.3g}'):g} ms" if value < 0.1 else f"{float(f'{value:.3g}'):g} s"


def ratio(value):
    return f"{value:,.0f}×" if value >= 10 else f"{value:.2g}×"


def shown(row):
    """Pass a row through, showing it on stderr so that a long run has something to watch."""
    print(*row.values(), sep=" | ", file=sys.stderr, flush=True)
    return row


def markdown(rows):
    header = list(dict.fromkeys(key for row in rows for key in row))
    top, *body = (
        f"| {' | '.join(map(str, line))} |"
        for line in [header, *([row.get(key, "") for key in header] for row in rows)]
    )
    return "\n".join([top, "|---" * len(header) + "|", *body])


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    kernels = {library.get("architecture") for library in threadpoolctl.threadpool_info()} - {None}
    return (
        f"*{model[1] if model else platform.machine()}, {os.cpu_count()} cores; Python {platform.python_version()}, "
        f"JAX {version('jax')}, NumPy {np.__version__} on OpenBLAS's {'/'.join(sorted(kernels))} kernels.*"
    )


def write_into_docs(name, text):
    """Fill the place of that name on the page of timings. A table with no place there is only printed."""
    place = re.compile(rf"(<!-- bench: {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    TIMINGS.write_text(place.sub(lambda match: f"{match[1]}{text}\n{match[2]}", TIMINGS.read_text("utf-8")), "utf-8")
