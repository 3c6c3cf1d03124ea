"""Results as Markdown, and their places in docs/."""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import threadpoolctl

DOCS = Path(__file__).parent.parent / "docs"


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
    lines = [header, ["---"] * len(header), *([row.get(key, "") for key in header] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    kernels = {library.get("architecture") for library in threadpoolctl.threadpool_info()} - {None}
    return (
        f"*{model[1] if model else platform.machine()}, {os.cpu_count()} cores; Python {platform.python_version()}, "
        f"JAX {version('jax')}, NumPy {np.__version__} on OpenBLAS's {'/'.join(sorted(kernels))} kernels.*"
    )


def write_into_docs(name, table):
    pattern = re.compile(rf"(<!-- bench: {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    pages = [page for page in DOCS.glob("*.md") if pattern.search(page.read_text())]
    if not pages:
        raise SystemExit(f"no page in docs/ has a place for {name!r}")
    pages[0].write_text(pattern.sub(lambda match: f"{match[1]}{table}\n{match[2]}", pages[0].read_text()))
