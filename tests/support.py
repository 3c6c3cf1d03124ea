"""Data and oracles that several test files share."""

from contextlib import contextmanager
from fractions import Fraction
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from gradfit.support import disk_cache, programs

t = np.arange(100.0)
s = t % 7
z = (t - t.mean()) / t.std()


def problem(rows=200, features=3, condition=3.0, noise=0.1, seed=0):
    """Correlated columns with a chosen spectrum."""
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.standard_normal((features, features)))[0]
    X = rng.standard_normal((rows, features)) * np.geomspace(1, 1 / condition, features) @ rotation
    return X, 2 + X @ rng.standard_normal(features) + noise * rng.standard_normal(rows)


def exact_theta(X, y, weights=None, l2=0.0, intercept=True):
    """The normal equation in rational arithmetic, rounded once."""
    return np.array([0.0] * (not intercept) + list(map(float, _swept(X, y, weights, l2, intercept)[:-1, -1])))


def exact_stderr(X, y, intercept):
    *inverse_diagonal, residual_squares = _swept(X, y, None, 0, intercept).diagonal()
    return np.sqrt([float(entry * residual_squares / (len(y) - len(inverse_diagonal))) for entry in inverse_diagonal])


def _swept(X, y, weights, l2, intercept):
    """The products of [1 X y] after the sweep operator: the inverse, theta beside it, and the residual squares."""
    rational = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])
    rows = rational(np.column_stack([np.ones(len(y))] * intercept + [X, y]))
    shares = rational(np.ones(len(y)) if weights is None else weights)
    system = rows.T @ (shares[:, None] * rows)
    for j in range(intercept, len(system) - 1):
        system[j, j] += Fraction(l2) * shares.sum()
    for j in range(len(system) - 1):
        pivot, row, column = system[j, j], system[j].copy(), system[:, j].copy()
        system -= np.outer(column, row / pivot)
        system[j], system[:, j], system[j, j] = row / pivot, -column / pivot, 1 / pivot
    return system


def lstsq_theta(X, y, weights=None, l2=0.0):
    """LAPACK's answer, with the slopes of least norm."""
    shares = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    X_mean, y_mean, root = shares @ X, shares @ y, np.sqrt(shares)
    rows, values = root[:, None] * (X - X_mean), root * (y - y_mean)
    if l2:
        rows, values = np.vstack([rows, l2**0.5 * np.eye(X.shape[1])]), np.append(values, np.zeros(X.shape[1]))
    slopes = np.linalg.lstsq(rows, values)[0]
    return np.append(y_mean - X_mean @ slopes, slopes)


def distance(theta, expected):
    return np.linalg.norm(np.asarray(theta) - expected) / np.linalg.norm(expected)


_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _compilations.append(event) if event.endswith("jaxpr_to_mlir_module_duration") else None
)


def _load(*arguments, load=disk_cache._load):
    """A program from the disk counts too."""
    program = load(*arguments)
    _compilations.append("loaded")
    return program


disk_cache._load = _load


@contextmanager
def no_compilation():
    before = len(_compilations)
    yield
    assert len(_compilations) == before


def compilations():
    return len(_compilations)


class Call(NamedTuple):
    name: str
    static: tuple
    program: object
    arguments: tuple
    devices: set  # on which the results lie


@contextmanager
def calls():
    """Each call of one of gradfit's compiled programs."""
    made, lookup = [], programs._program

    def watched(function, static, *signature):
        def call(*arguments):
            result = program(*arguments)
            places = {device for leaf in jax.tree.leaves(result) for device in leaf.devices()}
            made.append(Call(getattr(function, "func", function).__name__, static, program.jitted, arguments, places))
            return result

        program = lookup(function, static, *signature)
        return call

    with mock.patch.object(programs, "_program", watched):
        yield made
