"""Where descent overtakes the normal equation."""

import gradfit
from bench.report import seconds, shown


def run(arguments):
    table = []
    for condition in (1, 10):
        for features in (100, 500, 1_000, 2_000) if arguments.quick else (100, 500, 1_000, 2_000, 4_000):
            data = gradfit.synthetic(40_000, features, condition=condition).arrays()
            comparison = gradfit.compare(*data, methods=["auto", "cg", "normal"], repeats=2)
            assert all(timing.error < 1e-7 for timing in comparison), comparison
            row = {"40,000 rows ×": f"{features:,}", "condition": condition}
            row |= {f"`{timing.method}`": seconds(timing.seconds) for timing in comparison}
            table.append(shown(row | {"`cg` steps": comparison["cg"].steps}))
    return {"crossover": table}
