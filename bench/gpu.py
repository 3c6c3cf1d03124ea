"""The GPU tests, then the default fit on GPU arrays beside PyTorch and JAX's own solver."""

import os
import subprocess
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave room for PyTorch

import jax
import jax.numpy as jnp
import numpy as np

import gradfit
from bench import workloads
from bench.dense import ACCURATE, HEADLINE
from bench.report import DOCS, ratio, seconds, shown
from bench.timing import error, race


def run(arguments):
    if jax.default_backend() != "gpu":
        raise SystemExit("JAX sees no GPU")
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/data/test_devices.py"], cwd=DOCS.parent, check=True
    )
    return {"gpu": measure(jax.devices()[0], "cuda", HEADLINE[:3] if arguments.quick else HEADLINE)}


def measure(device, torch_device, shapes):
    table = []
    with jax.enable_x64(True):
        values, total = jnp.ones(2**28, device=device), jax.jit(jnp.sum)
        bandwidth = values.nbytes / race({"sum": lambda: total(values).block_until_ready()})["sum"].seconds
        for shape in shapes:
            X, y = workloads.dense(*shape)
            exact, timed = workloads.exact_theta(X, y), race(_contestants(X, y, device, torch_device))
            errors = {name: error(result, exact) for name, (_, _, result) in timed.items()}
            assert errors["gradfit"] < ACCURATE
            best = min(timed[name].seconds for name in timed if "gradfit" not in name and errors[name] < ACCURATE)
            row = {device.device_kind: "{:,} × {:,}".format(*shape)} | {
                name: seconds(timed[name].seconds) for name in timed
            }
            row["speed-up"] = ratio(best / timed["gradfit"].seconds)
            row["of bandwidth"] = f"{(X.nbytes + y.nbytes) / timed['gradfit'].seconds / bandwidth:.0%}"
            table.append(shown(row))
    return table


def _contestants(X, y, device, torch_device):
    import torch

    on_device, design = jax.device_put((X, y), device), np.column_stack([np.ones(len(y)), X])
    A, b, jax_design = (
        torch.as_tensor(design, device=torch_device),
        torch.as_tensor(y, device=torch_device),
        jax.device_put(design, device),
    )
    return {
        "gradfit": lambda: gradfit.fit(*on_device).theta,
        "gradfit, from host arrays": lambda: gradfit.fit(X, y, device=device).theta,
        "PyTorch normal equation": lambda: torch.linalg.solve(A.T @ A, A.T @ b).cpu().numpy(),
        "`torch.linalg.lstsq`": lambda: torch.linalg.lstsq(A, b[:, None]).solution[:, 0].cpu().numpy(),
        "`jnp.linalg.lstsq`": lambda: np.asarray(jnp.linalg.lstsq(jax_design, on_device[1])[0]),
    }
