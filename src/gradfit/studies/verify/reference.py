"""The cost whose autodiff is the standard: gradfit's or the user's, in float64, at many points at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.core.arrays import EPS
from gradfit.core.cost import Problem, costs
from gradfit.core.losses import Loss
from gradfit.core.penalty import Penalty
from gradfit.data.devices import cpu_devices, default_device
from gradfit.data.rows import Rows, is_sparse
from gradfit.programs import compiled
from gradfit.solve.host_matrix import HostProducts
from gradfit.solve.on_rows import problem_of_rows
from gradfit.studies.verify.layout import Layout, Structure

LARGE_VALUES = 2**20  # past this many, copying X or evaluating spare points takes longer than a call
_BATCH, _LARGE_BATCH = 32, 5  # points in each call; one size for all calls, so that it compiles once


class NotOneNumberError(ValueError):
    """A user's cost returned something else."""


@dataclass(frozen=True)
class _OurCost:
    """The points go through `costs` side by side, as targets do, so they share one read of X."""

    loss: Loss

    def __call__(self, points: jax.Array, data: tuple[Problem, jax.Array]) -> jax.Array:
        problem, places = data
        thetas = jnp.pad(points, ((0, 0), (0, 1)))[:, places]  # a place of -1 finds the 0 for a missing intercept
        theta, y = jnp.concatenate(list(thetas), axis=1), jnp.tile(problem.y, len(points))
        return costs(theta, problem._replace(y=y), self.loss).reshape(len(points), -1).sum(axis=1)


@dataclass(frozen=True)
class _UsersCost:
    cost: Callable[..., Any]
    structure: Structure

    def __call__(self, points: jax.Array, data: tuple[Any, Any]) -> jax.Array:
        def at(point: jax.Array) -> jax.Array:
            value = self.cost(self.structure.unflatten(point), *data)
            if not isinstance(value, jax.Array | np.ndarray | np.number | float | int) or np.size(value) != 1:
                found = f"the shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
                raise NotOneNumberError(
                    f"cost must return one number, such as a sum or a mean, but it returned {found}"
                )
            return jnp.reshape(value, ())

        return jax.vmap(at)(points)


@dataclass(frozen=True)
class Reference:
    costs_at: Callable[[jax.Array, Any], jax.Array]
    data: Any
    batch: int
    is_quadratic: bool = False
    eps: float = EPS  # of the arithmetic, which a user's cost may lower
    host: HostProducts | None = None  # keeps X alive

    @classmethod
    def of_ours(cls, rows: Rows, loss: Loss, penalty: Penalty, layout: Layout) -> "Reference":
        is_large, has_intercept = rows.values > LARGE_VALUES, bool(layout.intercepts.size)
        stays = (is_large or is_sparse(rows.X)) and default_device() in cpu_devices()
        host = HostProducts(rows) if stays else None
        problem = jax.device_put(problem_of_rows(rows, penalty, has_intercept, np.float64, host))
        places = np.vstack([layout.intercepts if has_intercept else np.full(rows.y.shape[1], -1), layout.slopes])
        batch = _LARGE_BATCH if is_large else _BATCH
        return cls(_OurCost(loss), (problem, places), batch, is_quadratic=loss.is_quadratic, host=host)

    @classmethod
    def of_users(cls, cost: Callable[..., Any], X: np.ndarray, y: np.ndarray, layout: Layout) -> "Reference":
        is_large = X.size + len(layout.names) > LARGE_VALUES // _BATCH
        data = jax.device_put((np.asarray(X, np.float64), np.asarray(y, np.float64)))
        reference = cls(_UsersCost(cost, layout.structure), data, _LARGE_BATCH if is_large else _BATCH)
        narrows = any(f"new_dtype={name}" in reference.program(layout) for name in ("float32", "float16", "bfloat16"))
        return replace(reference, eps=float(np.finfo(np.float32).eps)) if narrows else reference

    def program(self, layout: Layout) -> str:
        """The cost's operations, as text."""
        return str(jax.make_jaxpr(self.costs_at)(layout.example[None], self.data))

    def without_weights(self) -> "Reference | None":
        """None unless this is gradfit's cost with weights."""
        if not isinstance(self.costs_at, _OurCost) or self.data[0].weights is None:
            return None
        problem, places = self.data
        return replace(self, data=(problem._replace(weights=None, total_weight=jnp.float64(len(problem.y))), places))

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The costs and the gradients."""
        values, gradients = self._in_batches(_costs_and_gradients, points)
        return values, gradients

    def hessian_products(self, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self._in_batches(_hessian_products, points, directions)[0]

    def _in_batches(self, function: Callable[..., Any], *arrays: np.ndarray) -> list[np.ndarray]:
        count, results = len(arrays[0]), []
        for start in range(0, count, self.batch):
            rows = np.arange(start, start + self.batch).clip(max=count - 1)
            results.append(function(self.costs_at, self.data, *(np.float64(array[rows]) for array in arrays)))
        return [np.concatenate(parts, dtype=np.float64)[:count] for parts in zip(*jax.device_get(results), strict=True)]


@partial(compiled, static=1)
def _costs_and_gradients(costs_at: Callable[..., jax.Array], data: Any, points: jax.Array) -> tuple[jax.Array, ...]:
    values, pull_back = jax.vjp(lambda points: costs_at(points, data), points)
    return values, pull_back(jnp.ones_like(values))[0]


@partial(compiled, static=1)
def _hessian_products(
    costs_at: Callable[..., jax.Array], data: Any, points: jax.Array, directions: jax.Array
) -> tuple[jax.Array]:
    return (jax.jvp(jax.grad(lambda points: costs_at(points, data).sum()), (points,), (directions,))[1],)
