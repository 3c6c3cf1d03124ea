"""The functions under test. Each gives its values at some points, and the dtype that they came in."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.core.by_hand import gradient_sums, residuals
from gradfit.core.jax_settings import users_settings
from gradfit.core.penalty import Penalty
from gradfit.data.blocks import fold
from gradfit.data.rows import Rows, is_sparse
from gradfit.studies.verify.layout import Layout, flatten, leaves
from gradfit.studies.verify.reference import LARGE_VALUES


class WrongShapeError(ValueError):
    """A function returned another number of values than it must."""

    def __init__(self, message: str, values: np.ndarray) -> None:
        super().__init__(message)
        self.values = values


@dataclass(frozen=True)
class UsersFunction:
    name: str  # "gradient" or "Hessian"
    function: Callable[..., Any]
    X: Any
    y: np.ndarray
    layout: Layout
    in_64_bits: bool = False

    def gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.dtype]:
        values = np.stack([self._flat(result := self._call(point)) for point in points])  # it may reuse its array
        self._require_size(result, values, len(self.layout.names))
        return values, _dtype(result)

    def hessian(self, point: np.ndarray) -> tuple[np.ndarray, np.dtype]:
        """From a matrix, or from blocks nested as `jax.hessian` nests them."""
        result, sizes = self._call(point), self.layout.structure.sizes
        values, blocks = flatten(result), leaves(result)
        self._require_size(result, values, sum(sizes) ** 2)
        if len(blocks) != len(sizes) ** 2:
            return values.reshape(sum(sizes), -1), _dtype(result)
        parts = iter(blocks)
        nested = [[np.float64(next(parts)).reshape(rows, columns) for columns in sizes] for rows in sizes]
        return np.block(nested), _dtype(result)

    def with_64_bits(self) -> "UsersFunction":
        """The same function with float64 arrays and JAX's 64-bit mode. What that changes is its own rounding."""
        X, y = self.X.astype(np.float64, copy=False), self.y.astype(np.float64, copy=False)
        return replace(self, X=X, y=y, in_64_bits=True)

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

    def _call(self, point: np.ndarray) -> Any:
        """The user's arrays are safe: the function gets copies, or first read-only views where those are large."""
        theta = self.layout.structure.unflatten(point.astype(self.y.dtype))
        try:
            with users_settings(), jax.enable_x64(True) if self.in_64_bits else nullcontext():
                if isinstance(self.X, np.ndarray) and self.X.size > LARGE_VALUES:
                    try:
                        return self.function(theta, _read_only(self.X), self.y.copy())
                    except ValueError as error:
                        if "read-only" not in str(error):
                            raise
                        theta = self.layout.structure.unflatten(point.astype(self.y.dtype))
                return self.function(theta, self.X.copy(), self.y.copy())
        except Exception as error:
            raise failure(self.name, error, self.layout, self.X, self.y) from error


@dataclass(frozen=True)
class ByHand:
    """The textbook's formulas for the squared loss, in the dtype of the rows."""

    rows: Rows
    penalty: Penalty
    layout: Layout

    def gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.dtype]:
        return self._sums(points, with_y=True), self.rows.y.dtype

    def with_64_bits(self) -> "ByHand":
        return replace(self, rows=replace(self.rows, y=self.rows.y.astype(np.float64)))

    def hessian_products(self, directions: np.ndarray) -> np.ndarray:
        """The gradient is linear in θ, so H·v is the gradient at v with y = 0."""
        return self._sums(directions, with_y=False)

    def _sums(self, points: np.ndarray, with_y: bool) -> np.ndarray:
        rows, (_, _, _, intercepts, slopes) = self.rows, self.layout
        first = (
            points[:, intercepts].reshape(1, -1) if intercepts.size else np.zeros((1, len(points) * slopes.shape[1]))
        )
        theta = np.vstack([first, np.hstack(list(points[:, slopes]))]).astype(rows.y.dtype)

        def block_sums(X: Any, y: np.ndarray, weights: np.ndarray | None) -> tuple[Any, ...]:
            return gradient_sums(residuals(theta, X, np.tile(y, len(points)) if with_y else 0), X, weights)

        sums = block_sums(rows.X, np.asarray(rows.y), rows.weights) if is_sparse(rows.X) else fold(rows, block_sums)  # type: ignore[arg-type]
        gradient = np.stack(np.hsplit(np.vstack(sums) / rows.weight + self.penalty.gradient(theta), len(points)))
        flat = np.zeros(points.shape)
        flat[:, slopes] = gradient[:, 1:]
        flat[:, intercepts] = gradient[:, 0, : intercepts.size]
        return flat


def failure(name: str, error: Exception, layout: Layout, X: Any, y: np.ndarray) -> ValueError:
    theta = "parameters like params"
    if len(layout.structure.shapes) == 1:
        theta = f"theta {layout.structure.shapes[0]}" + (", the intercept first" if layout.intercepts.size else "")
    given = f"{theta}, X {X.shape} with no column of ones, and y {y.shape}"
    return ValueError(f"the {name} raised {error!r}; it was given {given}")


def _dtype(result: Any) -> np.dtype:
    """The coarsest among the leaves."""
    floats = [leaf.dtype for leaf in leaves(result) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return max([np.dtype(np.float64), *floats], key=lambda dtype: float(jnp.finfo(dtype).eps))


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
