import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gradfit
from gradfit.options import Options

SOURCE = Path(gradfit.__file__).parent
LAYERS = [
    {"errors", "example", "linalg"},
    {"core"},
    {"support"},
    {"methods", "spec"},
    {"data"},
    {"solve"},
    {"options"},
    {"routes", "agreement"},
    {"traced", "model"},
    {"job"},
    {"messages"},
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
    assert "gradfit.core.stopping" in needs["gradfit.core.loop"]
    graphlib.TopologicalSorter(needs).prepare()  # raises a CycleError that lists the circle


def test_the_core_is_pure_and_imports_only_linear_algebra():
    used = {name for path in (SOURCE / "core").glob("*.py") for name in imports(path)}
    assert {name.split(".")[1] for name in used if name.startswith("gradfit.")} == {"core", "linalg"}
    assert {name.split(".")[0] for name in used}.isdisjoint({"warnings", "os", "sys", "time", "threading", "scipy"})


def test_only_the_routing_file_reads_the_users_wishes():
    """Beyond routes.py, nobody gets at its predicates, and `Options` has none of its own."""
    assert [path.name for path in SOURCE.rglob("*.py") if "_Wishes" in path.read_text("utf-8")] == ["routes.py"]
    methods = [name for name, value in vars(Options).items() if hasattr(value, "__get__") and name[0] != "_"]
    assert methods == ["of", "parts"]


def test_no_solver_knows_the_options_or_asks_what_kind_of_data_it_has():
    for path in (SOURCE / "solve").rglob("*.py"):
        assert not re.search(r"\bOptions\b|isinstance\([^)]*\b(Rows|Stream|Compressed)\b", path.read_text("utf-8")), (
            path
        )


def test_solvers_reach_no_table_reader_and_the_rest_use_its_one_door():
    for path in SOURCE.rglob("*.py"):
        depths = {name.count(".") for name in imports(path) if name.startswith("gradfit.data.tables")}
        assert "tables" in path.parts or depths <= (set() if "solve" in path.parts else {3}), path


def test_each_class_name_has_one_meaning():
    nodes = (node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_a_warm_default_fit_enters_no_more_files_than_it_needs():
    entered = set()
    gradfit.fit([1, 2, 3], [1, 2, 4])
    sys.setprofile(lambda frame, *_: entered.add(Path(frame.f_code.co_filename)))
    try:
        gradfit.fit([1, 2, 3], [1, 2, 4])
    finally:
        sys.setprofile(None)
    own = sorted(str(path.relative_to(SOURCE)) for path in entered if SOURCE in path.parents)
    assert len(own) <= 38, " ".join(own)


def test_a_fit_loads_no_plotting_file_or_scikit_learn_module():
    script = "import sys, gradfit; gradfit.fit([1, 2, 3], [1, 2, 4]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"matplotlib", "sklearn", "polars", "pandas", "pyarrow"}.isdisjoint(loaded)
