"""The loop's own answer, with no refinement to hide a fault in it."""

from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pytest
from support import distance, exact_theta, problem

import gradfit
from gradfit.core import loop, methods, stopping
from gradfit.data.rows import as_rows
from gradfit.data.source import Source
from gradfit.options import Options
from gradfit.routes import routes
from gradfit.solve import Plan
from gradfit.solve.prepare import as_task, prepare
from gradfit.support.jax_settings import own_settings

X, y = problem()


@own_settings()
def descent(method=None, **options):
    chosen = Options.of(options)
    source, (spec, controls) = Source(as_rows(X + 5, y, None, None)), chosen.parts()
    plan = Plan(spec, routes(source.shape, chosen)[0], controls)
    recipe, task = as_task(prepare(source, plan), plan)
    return jax.device_get(jax.jit(lambda task: loop.run(recipe._replace(method=method or recipe.method), task))(task))


@pytest.mark.parametrize("options", [{}, {"l2": 0.3, "intercept": False}])
def test_the_defaults_one_step_lands_on_the_optimum(options):
    result = descent(**options)
    assert (result.status.name, result.steps) == ("converged", 1)
    assert distance(result.theta[:, 0], exact_theta(X + 5, y, **options)) < 1e-13


def test_that_answer_comes_from_jax_grad(monkeypatch):
    monkeypatch.setattr(jax, "grad", lambda cost, has_aux: lambda phi: (0 * phi, cost(phi)[1]))
    assert not descent().theta.any()


def test_the_finish_only_polishes_it():
    path = gradfit.fit(X + 5, y, history=True).history
    assert path.step[:2].tolist() == [0, 1]
    assert distance(path.theta[1], exact_theta(X + 5, y)) < 1e-13


def test_a_new_method_needs_only_a_step():
    @dataclass(frozen=True)
    class HalfSteps(methods.Method):
        def step(self, objective, point, memory, tuning):
            return point.phi - point.gradient / 2, None

    result = descent(HalfSteps(), tol=2.0**-20)
    assert (result.status.name, result.steps) == ("converged", 21)
    np.testing.assert_allclose(result.theta[:, 0], exact_theta(X + 5, y) * (1 - 2.0**-21), rtol=1e-12)


@pytest.mark.parametrize("module", [loop, stopping])
def test_the_loop_names_no_method(module):
    text = Path(module.__file__).read_text(encoding="utf-8")
    names = [f'"{name}"' for name in methods.METHODS] + [kind.__name__ for kind in methods.METHODS.values()]
    assert [name for name in [*names, "Batches", "Averaged", "optax"] if name in text] == []
