"""What a type checker sees of gradfit, and that the lists of options agree."""

import argparse
import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

import gradfit
from gradfit.cli import models as model_commands
from gradfit.core.losses import LossName
from gradfit.core.methods import METHODS, DescentName
from gradfit.core.task import StopName
from gradfit.data.given import Missing
from gradfit.data.tables.arguments import READING_OPTIONS, DecimalMark
from gradfit.linalg.preconditioner import PreconditionName
from gradfit.methods.batches import CountName, SamplingName
from gradfit.model.summary import RobustKind
from gradfit.options import DEFAULTS, DIRECT
from gradfit.sklearn import Regressor
from gradfit.studies import FitOptions
from gradfit.support.checks import Precision

ROOT = Path(__file__).parent.parent
CORRECT = """
from pathlib import Path
from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import scipy.sparse

import gradfit
from gradfit.sklearn import Regressor

X, y = gradfit.synthetic(100, 2, noise=0.1, seed=jax.random.key(0)).arrays()
model = gradfit.fit(X, y, weights=np.ones(100), l2=1, dtype=np.float32, history=True)
gradfit.fit([[1, 2], [3, 4.5]], (1, 2), method="gd", learning_rate=0.1, theta0=[0, 1, 2])
gradfit.fit(jnp.asarray(X), jnp.asarray(y), loss=jnp.abs, device=jax.devices()[0])
gradfit.fit(pd.DataFrame(X), target=1)
gradfit.fit(pl.DataFrame(X), pl.Series(y), features=["column_0"], missing="drop")
gradfit.fit("a.csv", target="y", weights="w")
gradfit.fit([Path("a.csv"), Path("b.csv")], target=["y", "z"])
gradfit.fit(scipy.sparse.csr_array(X), y)
gradfit.fit((X, y) for _ in range(3))
gradfit.fit(gradfit.compress(Path("a.csv"), target="y") + gradfit.compress(gradfit.synthetic(10, 2)))
gradfit.fit(X, y, method=optax.adam(0.1))
gradfit.fit(X, y, learning_rate=optax.cosine_decay_schedule(0.1, 100))

assert_type(model, gradfit.Model)
assert_type(gradfit.load(Path("model.json")).coef, np.ndarray)
assert_type(model.history, gradfit.History | None)
assert_type(model.predict("new.csv"), np.ndarray)
assert_type(model.predict(X, interval=0.9), gradfit.Prediction)
assert_type(next(model.predict_in_batches(X, 0.9)).upper, np.ndarray)
assert_type(model.summary(robust="HC3"), gradfit.Summary)
assert_type(gradfit.descend(X, y), gradfit.Result)
assert_type(gradfit.descend(X, y).status, gradfit.Status)
assert_type(gradfit.synthetic(10, 2), gradfit.Synthetic)
assert_type(gradfit.verify(X, y, lambda theta, X, y: theta, dtype="float32"), gradfit.Report)
rates = gradfit.sweep(X, y, np.geomspace(0.01, 1), method="momentum")
assert_type(rates, gradfit.Sweep)
assert_type(rates[0], gradfit.Model)
times = gradfit.compare(X, y, ["qr", optax.sgd(0.1), {"method": "gd", "learning_rate": 0.1}], tol=1e-6)
assert_type(times, gradfit.Comparison)
assert_type(gradfit.compare(X, y, {"exact": "qr"})["exact"], gradfit.Timing)
gradfit.plot.contours(rates, X, y, parameters=(0, "x2")).savefig("bowl.png")
gradfit.plot.scaling([times])
assert_type(Regressor(method="cg").fit(X, y).predict(X), np.ndarray)
""".splitlines()
MISTAKES = {
    "gradfit.fit(X, y, learning_rat=0.1)": "call-arg",
    "gradfit.sweep(X, y, [0.1], max_step=10)": "call-arg",
    "gradfit.compare(X, y, repeat=1)": "call-arg",
    "gradfit.compress(X, y, weight=y)": "call-arg",
    "gradfit.verify(X, y, point=y)": "call-arg",
    "gradfit.plot.contours(model, X, y, parameter=(0, 1))": "call-arg",
    "gradfit.fit(X, y, stop='eror')": "arg-type",
    "gradfit.sweep(X, y, [0.1], method='newton')": "arg-type",
    "gradfit.compare(X, y, ['newton'])": "list-item",
    "gradfit.fit(X, y, method='newton')": "arg-type",
    "gradfit.descend(X, y, method='qr')": "arg-type",
    "gradfit.fit(X, y, device='cuda0')": "arg-type",
    "gradfit.fit(X, y, learning_rate='0.1')": "arg-type",
    "Regressor(method='newton')": "arg-type",
    "model.summary(robust='HC4')": "arg-type",
    "gradfit.fit(X, y, max_steps='10')": "arg-type",
    "gradfit.compare(X, y, learning_rate='0.1')": "arg-type",
    "gradfit.synthetic(10, 2, noise='1')": "arg-type",
    "model.predict(X).lower": "attr-defined",
    "gradfit.fitt(X, y)": "attr-defined",
}


@pytest.mark.processes
def test_mypy_passes_a_correct_script_and_rejects_each_mistake(tmp_path):
    pytest.importorskip("mypy", reason="checking the types needs mypy, which is in the `test` extra")
    lines, script = [*CORRECT, *MISTAKES], tmp_path / "script.py"
    script.write_text("\n".join(lines), encoding="utf-8")
    # From the root it shares the project's cache, which spares it reading JAX and NumPy again.
    run = subprocess.run([sys.executable, "-m", "mypy", script], cwd=ROOT, capture_output=True, text=True)
    errors = re.findall(r"script\.py:(\d+): error: .*\[([a-z-]+)\]$", run.stdout, re.MULTILINE)
    assert {lines[int(line) - 1]: code for line, code in errors} == MISTAKES, run.stdout + run.stderr


def test_a_checker_sees_the_names_that_exist():
    tree = ast.parse(inspect.getsource(gradfit))
    assert {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname} == {*dir(gradfit)}


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("function", "lacks"),
    [
        (gradfit.fit, set()),
        (
            gradfit.descend,
            {*READING_OPTIONS, "resume", "progress", "target", "features", "missing", "device", "dtype", "distributed"},
        ),
        (
            Regressor,
            {*READING_OPTIONS, "weights", "validation", "resume", "target", "features", "missing", "distributed"},
        ),
    ],
    ids=["fit", "descend", "Regressor"],
)
def test_the_options_and_their_defaults_are_the_same_everywhere(function, lacks):
    own = {"derivative": "implicit"} if function is gradfit.descend else {}
    assert keywords(function) == own | {name: default for name, default in DEFAULTS.items() if name not in lacks}


def test_the_studies_and_the_estimator_give_the_options_the_same_types():
    hints, of_fit = get_type_hints(FitOptions), get_type_hints(gradfit.fit)
    assert hints.keys() == DEFAULTS.keys()
    assert all(get_type_hints(Regressor.__init__)[name] == hints[name] for name in keywords(Regressor))
    assert hints == {name: of_fit[name] for name in DEFAULTS}


def test_the_command_has_each_option_with_its_choices_and_its_default():
    parser = argparse.ArgumentParser()
    model_commands.add_fit_arguments(parser)
    flags = {action.dest: action for action in parser._actions if action.dest in DEFAULTS}
    assert flags.keys() == DEFAULTS.keys() - {"history", "resume"}  # --plot sets one; no file can resume
    assert all(flag.default in (None, DEFAULTS[name]) for name, flag in flags.items())
    literals = {"loss": LossName, "precondition": PreconditionName, "stop": StopName, "missing": Missing}
    literals |= {"count": CountName, "sampling": SamplingName, "decimal": DecimalMark}
    literals["dtype"] = get_args(Precision)[0]
    choices = {name: tuple(flag.choices) for name, flag in flags.items() if flag.choices}
    assert choices == {name: get_args(literal) for name, literal in literals.items()}
    assert set(re.findall(r"\w+", flags["method"].help)) - {"default", "or"} == {"auto", *METHODS, *DIRECT}
    assert get_args(RobustKind) == model_commands._ROBUST_KINDS


def test_the_typed_names_of_the_methods_are_those_that_exist():
    assert set(get_args(DescentName)) == {"auto", *METHODS}


@pytest.mark.parametrize(
    ("function", "arguments", "listed"),
    [
        (gradfit.compress, ([1, 2], [1, 2]), "missing"),
        (gradfit.sweep, ([1, 2], [1, 2], [0.1]), "max_steps"),
        (gradfit.compare, ([1, 2], [1, 2]), "repeats"),
        (gradfit.verify, ([1, 2], [1, 2]), "points"),
        (gradfit.synthetic, (2, 1), "noise"),
    ],
)
def test_a_misspelt_option_lists_those_that_exist(function, arguments, listed):
    with pytest.raises(TypeError, match=f"unknown option 'alpha'; the options are .*{listed}"):
        function(*arguments, alpha=1)
