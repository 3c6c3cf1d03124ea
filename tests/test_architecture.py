import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import gradfit

SOURCE = Path(gradfit.__file__).parent
LAYERS = [
    {"errors", "limits", "text", "files", "progress", "example", "programs", "disk_cache", "linalg", "protocols"},
    {"core"},
    {"penalties"},
    {"options", "option_checks"},
    {"data"},
    {"solve"},
    {"pure"},
    {"model"},
    {"resuming"},
    {"job"},
    {"messages", "working_set"},
    {"fitting"},
    {"studies"},
    {"plot", "sklearn"},
    {"cli"},
    {"__init__", "__main__"},
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    upward = []
    for path in SOURCE.rglob("*.py"):
        layer = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for name in imports(path):
            package, part, *_ = f"{name}.cli".split(".")  # a bare `import gradfit` is for the commands alone
            if package == "gradfit" and RANK[part] > RANK[layer]:
                upward.append((layer, name))
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    needs = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
    }
    assert "gradfit.model.summary" in needs["gradfit.model.model"]
    graphlib.TopologicalSorter(needs).prepare()  # raises a CycleError that lists the circle


def test_the_core_is_pure():
    used = {name.split(".")[0] for path in (SOURCE / "core").glob("*.py") for name in imports(path)}
    assert used.isdisjoint({"warnings", "os", "sys", "time", "threading", "scipy"})


def test_a_fit_loads_no_plotting_file_or_scikit_learn_module():
    script = "import sys, gradfit; gradfit.fit([1, 2, 3], [1, 2, 4]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"matplotlib", "sklearn", "polars", "pandas", "pyarrow"}.isdisjoint(loaded)
