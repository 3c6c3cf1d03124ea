"""A seeded suite of functions that are no regression, each with its gradient by hand and a planted mistake."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special

import gradfit


def _rosenbrock(rng, n):
    def gradient(xp, x):
        gap = x[1:] - x[:-1] ** 2
        return xp.pad(-400 * x[:-1] * gap - 2 * (1 - x[:-1]), (0, 1)) + xp.pad(200 * gap, (1, 0))

    return lambda xp, x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), gradient, rng.normal(size=n), ()


def _entropy(rng, n):
    start = rng.uniform(0.1, 1, n) * 10.0 ** rng.integers(-3, 3)
    return lambda xp, p: (p * xp.log(p)).sum(), lambda xp, p: xp.log(p) + 1, start, ()


def _kinks(rng, n):
    def cost(xp, x):
        return abs(x).sum() + xp.maximum(x[1:] - x[:-1], 0).sum() + 1e3

    def gradient(xp, x):
        rises = (x[1:] > x[:-1]).astype(x.dtype)
        return xp.sign(x) + xp.pad(rises, (1, 0)) - xp.pad(rises, (0, 1))

    return cost, gradient, np.zeros(n), ()


def _waves(rng, n):
    pitch = 10.0 ** rng.integers(0, 3)
    return lambda xp, x: xp.sin(pitch * x).sum(), lambda xp, x: pitch * xp.cos(pitch * x), rng.normal(size=n), ()


def _softmax(rng, n):
    """Images of bytes, and labels."""

    def logits(xp, w, images):
        return images.reshape(len(images), -1) / 255 @ w

    def cost(xp, w, images, labels):
        scores = logits(xp, w, images)
        return (xp.log(xp.exp(scores).sum(axis=1)) - scores[np.arange(len(labels)), labels]).mean()

    def gradient(xp, w, images, labels):
        errors = scipy.special.softmax(logits(np, w, images), axis=1) - np.eye(3)[labels]
        return xp.asarray(images.reshape(len(images), -1).T / 255 @ errors / len(labels))

    data = rng.integers(0, 256, (50, 2, n), np.uint8), rng.integers(0, 3, 50)
    return cost, gradient, rng.normal(size=(2 * n, 3)) / n, data


def _springs(rng, n):
    """A graph as a dictionary, with a word among its values."""

    def cost(xp, x, graph):
        return (graph["stiffness"] * (x[graph["from"]] - x[graph["to"]]) ** 4).sum() / 4 * len(graph["name"])

    def gradient(xp, x, graph):
        pulls = graph["stiffness"] * (x[graph["from"]] - x[graph["to"]]) ** 3 * len(graph["name"])
        return xp.asarray(np.bincount(graph["from"], pulls, n) - np.bincount(graph["to"], pulls, n))

    ends = np.arange(3 * n) % n, (np.arange(3 * n) + rng.integers(1, n, 3 * n)) % n
    graph = {"name": "net", "from": ends[0], "to": ends[1], "stiffness": rng.uniform(1, 2, 3 * n)}
    return cost, gradient, rng.normal(size=n) * 10.0 ** rng.integers(-2, 3), (graph,)


def _log_determinant(rng, n):
    def cost(xp, A):
        return xp.linalg.slogdet(A @ A.T + np.eye(len(A)))[1]

    def gradient(xp, A):
        return 2 * xp.linalg.solve(A @ A.T + np.eye(len(A)), A)

    return cost, gradient, rng.normal(size=(3, n)), ()


FUNCTIONS = [_rosenbrock, _entropy, _kinks, _waves, _softmax, _springs, _log_determinant]
MISTAKES = {  # the factor on the whole gradient, and that on its first entry
    "sign": (-1, 1),
    "twice": (2, 1),
    "lost": (1, 0),
    "one sign": (1, -1),
    "1% in one entry": (1, 1.01),
    "1e-6 in all": (1 + 1e-6, 1),
    "nan": (1, np.nan),
}


class GeneralCase(NamedTuple):
    label: str
    verify: Callable  # of whether to plant the mistake
    can_show: bool


def case(seed, sizes=(2, 5, 12, 60)):
    """Odd seeds have a cost in plain NumPy. A third of the gradients are in JAX's default float32."""
    rng, function = np.random.default_rng(seed), FUNCTIONS[seed // 2 % len(FUNCTIONS)]
    n, mistake, is_single = int(rng.choice(sizes)), str(rng.choice(list(MISTAKES))), rng.random() < 1 / 3
    cost, gradient, params, data = function(rng, n)

    def own_cost(params, *data):
        return float(cost(np, np.asarray(params), *data)) if seed % 2 else cost(jnp, params, *data)

    def verify(is_wrong):
        def own_gradient(params, *data):
            found = np.array(gradient(jnp, jnp.asarray(params), *data) if is_single else gradient(np, params, *data))
            if is_wrong:
                found *= MISTAKES[mistake][0]
                found.flat[0] *= MISTAKES[mistake][1]
            return found

        return gradfit.verify(*data, gradient=own_gradient, cost=own_cost, params=params, seed=seed)

    label = f"{seed}: {function.__name__}, {n}, {'NumPy' if seed % 2 else 'JAX'} cost, float32 {is_single}, {mistake}"
    return GeneralCase(label, verify, can_show=not (is_single and mistake == "1e-6 in all"))
