"""One case of the GPU suite: `python -m bench.gpu_case DEVICE ROWS FEATURES DTYPE [JOB]`. It prints JSON."""

import importlib
import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import gradfit
from bench.peers import textbook_loop
from bench.timing import error, race

LSTSQ_BYTES = 2e9  # these peers copy the data several times, and on more would take the case's whole time


def main(kind, rows, features, dtype, job="default"):
    device = jax.devices(kind)[0]
    X, y = gradfit.synthetic(int(rows), int(features), condition=1e4 if job == "ill-conditioned" else 3).device_arrays(
        device, dtype
    )
    read = jax.jit(lambda X, y: X.sum() + y.sum())
    _say({"card": device.device_kind, "read seconds": _timed(lambda: read(X, y).block_until_ready()).seconds})
    exact, contestants = JOBS.get(job, _least_squares)(X, y)
    for name, prepare in contestants.items():
        try:
            timed = _timed(prepare())
            miss = exact(timed.result) if callable(exact) else error(timed.result, exact)
            _say({name: {"seconds": timed.seconds, "error": float(miss)}})
        except Exception as failure:
            _say({name: f"failed: {type(failure).__name__}"})
            print(f"{name}: {failure}", file=sys.stderr)


def _least_squares(X, y):
    contestants = {
        "gradfit": lambda: lambda: gradfit.fit(X, y).theta,
        "PyTorch normal equation": lambda: _normal_equation("torch", X, y),
        "CuPy normal equation": lambda: _normal_equation("cupy", X, y),
    }
    if X.nbytes <= LSTSQ_BYTES:
        contestants["`torch.linalg.lstsq`"] = lambda: _torch_lstsq(X, y)
        contestants["`jnp.linalg.lstsq`"] = lambda: _jax_lstsq(X, y)
    return _exact_theta(X, y), contestants


def _textbook_steps(X, y):
    def by_hand():
        return np.asarray(textbook_loop(X, y, 0.1, 100))

    ours = partial(gradfit.fit, X, y, learning_rate=0.1, tol=0, max_steps=100, compress=False)
    return by_hand(), {"gradfit": lambda: lambda: ours().theta, "a jitted loop": lambda: by_hand}


def _batches(X, y, rates=(0.1,)):
    """One epoch of batches in order, at each rate."""

    @jax.jit
    def scan(X, y, rate):
        def step(theta, first):
            rows, targets = (jax.lax.dynamic_slice_in_dim(values, first, BATCH) for values in (X, y))
            return theta - rate * jax.grad(gradfit.cost)(theta, rows, targets), None

        return jax.lax.scan(step, jnp.zeros(X.shape[1] + 1), jnp.arange(0, len(y), BATCH))[0]

    def by_hand():
        return np.ravel([scan(X, y, rate) for rate in rates])

    def ours():
        runs = gradfit.sweep(X, y, rates, batch_size=BATCH, sampling="ordered", tol=0, max_steps=1, history=False)
        return np.ravel([run.theta for run in runs])

    return by_hand(), {"gradfit": lambda: ours, "a jitted loop": lambda: by_hand}


def _lasso_path(X, y):
    """No peer here fits one. The error is how far the steepest slope of the squared loss is from l1."""

    def miss(model_and_value):
        model, value = model_and_value
        return abs(abs(jax.grad(gradfit.cost)(model.theta, X, y)[1:]).max() / value - 1)

    def ours():
        found = gradfit.path(X, y, folds=5, standardize=False)
        return found[50], found.values[50]

    return miss, {"gradfit": lambda: ours}


def _quantile(X, y):
    """Nor one of these. The error is by how much more than the exactly fitted rows the share below the fit is off."""

    def miss(theta):
        return max(abs((y < gradfit.hypothesis(theta, X)).sum() - 0.9 * len(y)) - len(theta), 0) / len(y)

    return miss, {"gradfit": lambda: lambda: gradfit.fit(X, y, loss=gradfit.quantile(0.9)).theta}


BATCH = 4_000  # which divides every number of rows here
JOBS = {
    "textbook steps": _textbook_steps,
    "mini-batches": _batches,
    "sweep": partial(_batches, rates=np.geomspace(0.01, 0.5, 10)),
    "lasso path": _lasso_path,
    "quantile": _quantile,
}


def _say(found):
    print(json.dumps(found), flush=True)


def _timed(call):
    return race({"": call}, rounds=3, budget=1)[""]


def _normal_equation(library, X, y):
    """On the same memory, with no copy, no centring of the rows and no validation."""
    xp = importlib.import_module(library)
    X, y = xp.from_dlpack(X), xp.from_dlpack(y)

    def solve():
        X_mean, y_mean = X.mean(0), y.mean()
        gram, moment = X.T @ X - len(y) * xp.outer(X_mean, X_mean), y @ X - len(y) * y_mean * X_mean
        slopes = xp.linalg.solve(gram, moment)
        return np.array([float(y_mean - X_mean @ slopes), *slopes.tolist()])

    return solve


def _torch_lstsq(X, y):
    import torch

    design, target = torch.from_dlpack(_with_ones(X)), torch.from_dlpack(y)[:, None]
    return lambda: torch.linalg.lstsq(design, target).solution[:, 0].cpu().numpy()


def _jax_lstsq(X, y):
    design = _with_ones(X)
    return lambda: np.asarray(jnp.linalg.lstsq(design, y)[0])


def _with_ones(X):
    return jnp.pad(X, ((0, 0), (1, 0)), constant_values=1).block_until_ready()


def _exact_theta(X, y):
    """The normal equation in float64, by blocks and refined once. It owes nothing to gradfit."""
    size = min(2**25 // X.shape[1], len(X))

    @jax.jit
    def sums(X, y, start, theta):
        first = jnp.minimum(start, len(X) - size)  # the last block overlaps the one before
        is_new = (first + jnp.arange(size) >= start)[:, None]
        block, target = (jax.lax.dynamic_slice_in_dim(values, first, size).astype(float) for values in (X, y))
        design = jnp.where(is_new, jnp.pad(block, ((0, 0), (1, 0)), constant_values=1), 0)
        return design.T @ design, (target - design @ theta) @ design

    theta = np.zeros(X.shape[1] + 1)
    for _ in range(2):
        gram, moment = 0, 0
        for start in range(0, len(X), size):
            more_gram, more_moment = sums(X, y, start, theta)
            gram, moment = gram + more_gram, moment + more_moment
        theta = theta + np.asarray(jnp.linalg.solve(gram, moment))
    return theta


if __name__ == "__main__":
    with jax.enable_x64(True):
        main(*sys.argv[1:])
