"""What is compared, each as a function of one flat vector of parameters.

`ParameterLayout` says what the vector's entries are. Autodiff of a `ReferenceCost` is the standard, and `UsersFunction`
and `ByHand` are held against it.
"""

import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from numpy.typing import ArrayLike

from gradfit.core.cost import Problem, costs
from gradfit.core.losses import Loss
from gradfit.core.penalty import Penalty
from gradfit.data.blocks import fold
from gradfit.data.devices import cpu_devices, default_device
from gradfit.data.residuals import gradient_sums, residuals
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.schema import Schema
from gradfit.linalg import EPS, Array, namespace
from gradfit.solve.on_rows import HostProducts, problem_of_rows
from gradfit.support.checks import read_only, without_a_copy
from gradfit.support.jax_settings import users_settings
from gradfit.support.programs import compiled

_INTERCEPT_NAME = re.compile(r"\b(b|b0|bias|intercept|const\w*|offset|theta_?0)\b", re.IGNORECASE)
_LARGE_VALUES = 2**20  # past this many, copying X or evaluating spare points takes longer than a call
SINGLE_EPS = float(np.finfo(np.float32).eps)
_BATCHES = 32, 5  # points in each call, on small data and on large; one size, so that it compiles once


class Structure(NamedTuple):
    """A pytree and its leaves' shapes. A plain array is a tree of one leaf."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def unflatten(self, flat: Any) -> Any:
        ends = np.cumsum(self.sizes)
        parts = zip(ends, self.sizes, self.shapes, strict=True)
        return self.tree.unflatten([flat[end - size : end].reshape(shape) for end, size, shape in parts])


class ParameterLayout(NamedTuple):
    structure: Structure
    names: list[str]
    example: np.ndarray  # flat
    intercepts: np.ndarray  # (k,): places in the flat vector; empty if there are none, or if they can't be told
    slopes: np.ndarray  # (n, k), likewise
    basis: np.ndarray | None = None  # if the vector counts moves along these rows, away from the example

    @classmethod
    def of_theta(cls, schema: Schema, intercept: bool) -> "ParameterLayout":
        """gradfit's own: the intercept first, and a column for each target if there are several."""
        names, targets = ["intercept", *schema.terms] if intercept else schema.terms, len(schema.targets)
        shape = (len(names), targets) if targets > 1 else (len(names),)
        if targets > 1:
            names = [f"{name} for {target}" for name in names for target in schema.targets]
        places = np.arange(len(names)).reshape(-1, targets)
        intercepts, slopes = (places[0], places[1:]) if intercept else (places[0, :0], places)
        return cls(Structure(jax.tree.structure(0), (shape,)), names, np.zeros(len(names)), intercepts, slopes)

    @classmethod
    def of_params(cls, params: Any, features: int, targets: int, intercept: bool) -> "ParameterLayout":
        with_paths, tree = jax.tree.flatten_with_path(params)
        paths = [jax.tree_util.keystr(path, simple=True, separator=".") or "theta" for path, _ in with_paths]
        arrays = leaves(params)
        if not sum(array.size for array in arrays) or any(array.dtype.kind not in "fiuV" for array in arrays):
            raise ValueError("params must be an array of real numbers, or a pytree of them")
        names = [
            f"{path}[{', '.join(map(str, index))}]" if index else path
            for path, array in zip(paths, arrays, strict=True)
            for index in np.ndindex(array.shape)
        ]
        structure = Structure(tree, tuple(array.shape for array in arrays))
        places = leaves(structure.unflatten(np.arange(len(names))))
        return cls(structure, names, flatten(params), *_linear_places(places, paths, features, targets, intercept))

    def along(self, basis: np.ndarray, origin: np.ndarray) -> "ParameterLayout":
        names = [f"random direction {count + 1}" for count in range(len(basis))]
        return ParameterLayout(self.structure, names, origin, self.intercepts[:0], self.slopes[:0], basis)

    def params(self, point: np.ndarray, dtype: Any) -> Any:
        return self.structure.unflatten(
            (point if self.basis is None else self.example + point @ self.basis).astype(dtype)
        )

    def points(self, given: Any) -> np.ndarray:
        """One point or several, each flat or in the parameters' own structure."""
        values = flatten(given)
        if not values.size or values.size % len(self.names) or not np.isfinite(values).all():
            raise ValueError(f"each of the points must hold {len(self.names):,} finite values, as theta does")
        return values.reshape(-1, len(self.names))


def leaves(tree: Any) -> list[np.ndarray]:
    return [np.asarray(leaf.toarray() if is_sparse(leaf) else without_a_copy(leaf)) for leaf in jax.tree.leaves(tree)]


def flatten(tree: Any) -> np.ndarray:
    return np.concatenate([np.empty(0), *(leaf.astype(np.float64).ravel() for leaf in leaves(tree))])


def _linear_places(
    places: list[np.ndarray], paths: list[str], features: int, targets: int, intercept: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A leaf is known by its size, then by its name, and otherwise the intercept comes first."""
    flat = np.concatenate([leaf.ravel() for leaf in places])
    if not features or len(flat) != (features + 1 if intercept else features) * targets:
        return flat[:0], flat[:0].reshape(0, targets)
    intercepts = flat[:0]
    if intercept:
        fitting = [(path, leaf) for path, leaf in zip(paths, places, strict=True) if leaf.size == targets]
        fitting.sort(key=lambda pair: (not _INTERCEPT_NAME.search(pair[0]), pair[1].ndim))
        intercepts = fitting[0][1].ravel() if fitting else flat[:targets]
    slopes = np.setdiff1d(flat, intercepts)
    if features != targets and any(leaf.shape == (targets, features) for leaf in places):  # as PyTorch stores them
        return intercepts, slopes.reshape(targets, features).T
    return intercepts, slopes.reshape(features, targets)


class NotOneNumberError(ValueError):
    """A user's cost returned something else."""


class FunctionError(ValueError):
    """A user's function raised."""


def one_number(value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray | np.number | float | int) or np.size(value) != 1:
        found = f"the shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise NotOneNumberError(f"cost must return one number, such as a sum or a mean, but it returned {found}")
    return namespace(value).reshape(value, ())


def with_floats_as(data: tuple[Any, ...], dtype: Any) -> tuple[Any, ...]:
    """Anything that holds no array of other floats stays the same object."""

    def differs(leaf: Any) -> bool:
        return hasattr(leaf, "astype") and hasattr(leaf, "dtype") and leaf.dtype.kind == "f" and leaf.dtype != dtype

    if not any(map(differs, jax.tree.leaves(data))):
        return data
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if differs(leaf) else leaf, data)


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

    def __call__(self, points: jax.Array, data: tuple[Any, ...]) -> jax.Array:
        return jax.vmap(lambda point: one_number(self.cost(self.structure.unflatten(point), *data)))(points)


@dataclass(frozen=True)
class ReferenceCost:
    costs_at: Callable[[jax.Array, Any], jax.Array]
    data: Any
    is_large: bool
    is_quadratic: bool = False
    eps: float = EPS  # of the arithmetic, which a user's cost may lower
    host: HostProducts | None = None  # keeps X alive
    standard = "autodiff"
    doubts = None  # it is exact, to rounding

    @classmethod
    def of_ours(cls, rows: Rows, loss: Loss, penalty: Penalty, layout: ParameterLayout) -> "ReferenceCost":
        is_large, has_intercept = rows.values > _LARGE_VALUES, bool(layout.intercepts.size)
        stays = (is_large or is_sparse(rows.X)) and rows.on_host and default_device() in cpu_devices()
        host = HostProducts(rows) if stays else None
        problem = jax.device_put(
            problem_of_rows(rows, penalty, has_intercept, np.float64, host.matrix if host else None)
        )
        places = np.vstack([layout.intercepts if has_intercept else np.full(rows.y.shape[1], -1), layout.slopes])
        return cls(_OurCost(loss), (problem, places), is_large, is_quadratic=loss.is_quadratic, host=host)

    @classmethod
    def of_users(cls, cost: Callable[..., Any], data: tuple[Any, ...], layout: ParameterLayout) -> "ReferenceCost":
        """Raises unless JAX can differentiate it. Data other than plain floats is compiled in, and so never traced."""
        size = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(data)) + len(layout.names)
        data = tuple(map(read_only, with_floats_as(data, np.float64)))
        is_plain = all(isinstance(part, Array) and part.dtype == np.float64 for part in data)
        traced: Any = _UsersCost(cost if is_plain else lambda params: cost(params, *data), layout.structure)
        placed, is_large = jax.device_put(data) if is_plain else (), size > _LARGE_VALUES // _BATCHES[0]
        program = jax.make_jaxpr(partial(traced))(np.tile(layout.example, (_BATCHES[is_large], 1)), placed)
        narrows = any(f"new_dtype={name}" in str(program) for name in ("float32", "float16", "bfloat16"))
        if program.consts:  # while a program holds one of the user's arrays, JAX takes it for 64 bits in their code too
            run = jaxpr_as_fun(ClosedJaxpr(program.jaxpr, list(map(np.array, program.consts))))
            traced = lambda points, data: run(points, *data)[0]  # noqa: E731
        reference = cls(traced, placed, is_large, eps=SINGLE_EPS if narrows else EPS)
        reference.at(layout.example)
        return reference

    def program(self, layout: ParameterLayout) -> str:
        """The cost's operations, as text."""
        return str(jax.make_jaxpr(self.costs_at)(np.tile(layout.example, (_BATCHES[self.is_large], 1)), self.data))

    def without_weights(self) -> "ReferenceCost | None":
        """None unless this is gradfit's cost with weights."""
        if not isinstance(self.costs_at, _OurCost) or self.data[0].weights is None:
            return None
        problem, places = self.data
        return replace(self, data=(problem._replace(weights=None, total_weight=jnp.float64(len(problem.y))), places))

    def costs(self, points: ArrayLike) -> np.ndarray:
        return self.at(points)[0]

    def at(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The costs and the gradients. The parameters lie along the last axis, after any number of others."""
        shape = np.shape(points)
        values, gradients = self._in_batches(_costs_and_gradients, np.reshape(points, (-1, shape[-1])))
        return values.reshape(shape[:-1]), gradients.reshape(shape)

    def hessian_products(self, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self._in_batches(_hessian_products, points, directions)[0]

    def _in_batches(self, function: Callable[..., Any], *arrays: np.ndarray) -> list[np.ndarray]:
        count, batch, results = len(arrays[0]), _BATCHES[self.is_large], []
        for start in range(0, count, batch):
            rows = np.arange(start, start + batch).clip(max=count - 1)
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


class WrongShapeError(ValueError):
    """A function returned another number of values than it must."""

    def __init__(self, message: str, values: np.ndarray) -> None:
        super().__init__(message)
        self.values = values


@dataclass(frozen=True)
class UsersFunction:
    name: str  # "cost", "gradient" or "Hessian"
    function: Callable[..., Any]
    data: tuple[Any, ...]  # its arguments after the parameters
    layout: ParameterLayout
    dtype: Any  # of the parameters
    in_64_bits: bool = False

    def gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.dtype]:
        values = np.stack([self._flat(result := self.call(point)) for point in points])  # it may reuse its array
        self._require_size(result, values, len(self.layout.example))
        return values if self.layout.basis is None else values @ self.layout.basis.T, _dtype(result)

    def hessian(self, point: np.ndarray) -> tuple[np.ndarray, np.dtype]:
        """From a matrix, or from blocks nested as `jax.hessian` nests them."""
        result, sizes, basis = self.call(point), self.layout.structure.sizes, self.layout.basis
        values, blocks = flatten(result), leaves(result)
        self._require_size(result, values, sum(sizes) ** 2)
        matrix, parts = values.reshape(sum(sizes), -1), iter(blocks)
        if len(blocks) == len(sizes) ** 2:
            matrix = np.block([[np.float64(next(parts)).reshape(rows, columns) for columns in sizes] for rows in sizes])
        return matrix if basis is None else basis @ matrix @ basis.T, _dtype(result)

    def with_64_bits(self) -> "UsersFunction":
        """The same function with float64 arrays and JAX's 64-bit mode. What that changes is its own rounding."""
        return replace(self, data=with_floats_as(self.data, np.float64), dtype=np.float64, in_64_bits=True)

    def _flat(self, result: Any) -> np.ndarray:
        """Leaves are paired by their paths, so a dictionary with other keys is not the parameters' structure."""
        wanted = self.layout.structure.tree
        if isinstance(result, dict) and jax.tree.structure(result) != wanted:
            raise WrongShapeError(f"Your gradient returned {jax.tree.structure(result)}, not {wanted}.", np.empty(0))
        return flatten(result)

    def _require_size(self, result: Any, values: np.ndarray, size: int) -> None:
        if values.shape[-1] != size:
            shapes = " and ".join(str(leaf.shape) for leaf in leaves(result)[:3])
            found = f"the shape {shapes}" if shapes else repr(result)
            raise WrongShapeError(f"Your {self.name} returned {found}, but must hold {size:,} values.", values)

    def call(self, point: np.ndarray) -> Any:
        """The user's arrays are safe: the function gets copies, or first read-only views where those are large."""

        def with_copies(most_values: float) -> Any:
            data = (_protected(part, most_values) for part in self.data)
            return self.function(self.layout.params(point, self.dtype), *data)

        try:
            with users_settings(), jax.enable_x64(True) if self.in_64_bits else nullcontext():
                try:
                    return with_copies(_LARGE_VALUES)
                except ValueError as error:
                    if "read-only" not in str(error):
                        raise
                return with_copies(np.inf)
        except Exception as error:
            raise FunctionError(f"Your {self.name} raised {error!r}{self._what_it_got()}.") from error

    def _what_it_got(self) -> str:
        if not self.layout.slopes.size:
            return ""
        (X, y), shapes, theta = self.data, self.layout.structure.shapes, "parameters like params"
        if len(shapes) == 1:
            theta = f"theta {shapes[0]}" + (", the intercept first" if self.layout.intercepts.size else "")
        return f"; it was given {theta}, X {X.shape} with no column of ones, and y {y.shape}"


@dataclass(frozen=True)
class ByHand:
    """The textbook's formulas for the squared loss, in the dtype of the rows."""

    rows: Rows
    penalty: Penalty
    layout: ParameterLayout

    def gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.dtype]:
        return self._sums(points, with_y=True), self.rows.y.dtype

    def with_64_bits(self) -> "ByHand":
        return replace(self, rows=replace(self.rows, y=self.rows.y.astype(np.float64)))

    def hessian_products(self, directions: np.ndarray) -> np.ndarray:
        """The gradient is linear in θ, so H·v is the gradient at v with y = 0."""
        return self._sums(directions, with_y=False)

    def _sums(self, points: np.ndarray, with_y: bool) -> np.ndarray:
        rows, intercepts, slopes = self.rows, self.layout.intercepts, self.layout.slopes
        first = (
            points[:, intercepts].reshape(1, -1) if intercepts.size else np.zeros((1, len(points) * slopes.shape[1]))
        )
        theta = np.vstack([first, np.hstack(list(points[:, slopes]))]).astype(rows.y.dtype)

        arguments = (theta, theta.dtype.type(with_y))
        sums = (
            _textbook_sums(rows.X, rows.y, rows.weights, *arguments)
            if is_sparse(rows.X)
            else fold(rows, _textbook_sums, *arguments)
        )
        gradient = np.stack(np.hsplit(np.vstack(sums) / rows.weight + self.penalty.gradient(theta), len(points)))
        flat = np.zeros(points.shape)
        flat[:, slopes] = gradient[:, 1:]
        flat[:, intercepts] = gradient[:, 0, : intercepts.size]
        return flat


def _textbook_sums(X: Any, y: Any, weights: Any, theta: Any, share_of_y: Any) -> tuple[Any, ...]:
    return gradient_sums(
        residuals(theta, X, share_of_y * namespace(y).tile(y, theta.shape[1] // y.shape[1])), X, weights
    )


def eps_of(dtype: np.dtype) -> float:
    return max(float(jnp.finfo(dtype).eps), EPS)


def _dtype(result: Any) -> np.dtype:
    """The coarsest among the leaves."""
    floats = [leaf.dtype for leaf in leaves(result) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return max([np.dtype(np.float64), *floats], key=eps_of)


def _protected(part: Any, most_values: float) -> Any:
    if isinstance(part, np.ndarray) and part.size > most_values:
        return read_only(part)
    return part.copy() if isinstance(part, np.ndarray) or is_sparse(part) else part
