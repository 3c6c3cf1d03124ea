"""Seeded data with a known θ, from normal numbers that are the same on the host and on a device."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.special import erfinv
from numpy.typing import ArrayLike

from gradfit.core.methods import Schedule, Tuning
from gradfit.data.blocks import CACHE_VALUES, in_threads
from gradfit.data.devices import Device, cpu_devices, default_device, find_device
from gradfit.data.rows import as_numbers
from gradfit.linalg import Array, as_key
from gradfit.methods.schedules import as_schedule, check_schedule, is_constant
from gradfit.methods.theory import SgdNoise, greatest_rate, mean_risks
from gradfit.support.checks import (
    Precision,
    Seed,
    as_integer,
    check_count,
    check_number,
    checked_dtype,
    key_words,
    lists_its_options,
)
from gradfit.support.jax_settings import own_settings
from gradfit.support.programs import compiled

_MOST_ROWS = 10**15
_BLOCK_VALUES = 2**21  # 16 MB. Each block has its own key, so another size would give other rows
_GPU_BLOCKS = 32  # 0.5 GB a chunk, so that the host's work on each is short beside the GPU's
_PIECE = 2**16  # numbers made by one key
_COUNTS = (1, 4, 16, 32)  # of pieces in one call. With so few sizes, new shapes of data seldom compile


@dataclass(frozen=True, eq=False)
class Synthetic:
    """Rows made on demand. Iterating gives (X, y) chunks of NumPy arrays, the same ones every time."""

    rows: int
    features: int
    condition: float
    noise: float
    seed: int
    theta: np.ndarray = field(repr=False)  # the true θ, with the intercept first
    spectrum: np.ndarray = field(repr=False)  # the eigenvalues of X's covariance

    def draw(self, rows: int, *, seed: Seed | None = None) -> "Synthetic":
        """Fresh rows from the same population. Each seed gives a different set, and none is the original."""
        check_count("rows", rows, 1, _MOST_ROWS)
        sequence = np.random.SeedSequence(self.seed, spawn_key=(0, 0, 0) if seed is None else (as_integer(seed),))
        return replace(self, rows=int(rows), seed=int(sequence.generate_state(1, np.uint64)[0]))

    def excess_risk(self, theta: ArrayLike) -> Any:
        """The population's J(θ) − J(θ*), exactly: a number for one θ, and one for each row of a path."""
        return self._squared_gaps(theta) @ self._curvatures / 2

    @own_settings()
    def expected_risk(
        self,
        learning_rate: Schedule,
        steps: int,
        *,
        batch_size: int = 1,
        momentum: Schedule = 0,
        average: bool | int = False,
        theta0: ArrayLike | None = None,
        intercept: bool = True,
    ) -> np.ndarray:
        """The exact mean excess risk of SGD on fresh rows, after 0 to `steps` updates. The options are `fit`'s.

        >>> synthetic(10, 1, theta=[0, 2], noise=0).expected_risk(0.5, 2, intercept=False)
        array([2.   , 1.5  , 1.125])
        """
        check_count("steps", steps, 0)
        check_count("batch_size", batch_size, 1)
        check_count("average", average, 0)
        check_schedule("learning_rate", learning_rate)
        check_schedule("momentum", momentum)
        start = np.zeros(len(self.theta)) if theta0 is None else _checked("theta0", theta0, len(self.theta)).copy()
        start[0] *= intercept
        has_momentum = not is_constant(momentum) or momentum != 0
        rates = Tuning(as_schedule(learning_rate, float), as_schedule(momentum, float) if has_momentum else None)
        noise = SgdNoise(self._curvatures, float(self.noise) ** 2, float(batch_size), float(intercept))
        return np.array(mean_risks(int(steps), noise, self._squared_gaps(start), rates, int(average) or None))

    def stable_rate(self, batch_size: int = 1, momentum: float = 0, *, intercept: bool = True) -> float:
        """The exact rate past which that mean grows without bound."""
        check_count("batch_size", batch_size, 1)
        check_schedule("momentum", float(momentum))
        return greatest_rate(SgdNoise(self._curvatures, 0.0, batch_size, intercept), momentum)

    @property
    def _curvatures(self) -> np.ndarray:
        return np.append(1, self.spectrum)

    def _squared_gaps(self, theta: ArrayLike) -> np.ndarray:
        """From the true θ: in the intercept, and along each eigenvector."""
        theta = np.asarray(theta, np.float64)
        if theta.shape[-1:] != self.theta.shape:
            raise ValueError(
                f"theta must end in {len(self.theta)} values, the intercept first; got shape {theta.shape}"
            )
        gap = theta - self.theta
        gap[..., 1:] = scipy.fft.dct(gap[..., 1:], norm="ortho")
        return gap**2

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self._on_the_host(default_device())

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """All of X and y, as float64 NumPy arrays."""
        X, y = np.empty((self.rows, self.features)), np.empty(self.rows)
        population = self._population(default_device())
        for index, start in enumerate(range(0, self.rows, self._block_rows)):
            block = slice(start, start + self._block_rows)
            _fill_block(X[block], y[block], index, population)
        return X, y

    def device_arrays(self, device: Device | None = None, dtype: Precision = "float64") -> tuple[jax.Array, jax.Array]:
        """All of X and y as JAX arrays, made on this device with no copy on the host. Left out, JAX's default."""
        return next(self._made_on(find_device(device), blocks=self.rows, dtype=checked_dtype(dtype)))

    def device_chunks(self, device: Any) -> Iterator[tuple[Array, Array]]:
        return self._on_the_host(device) if device in cpu_devices() else self._made_on(device, _GPU_BLOCKS)

    @property
    def _block_rows(self) -> int:
        return max(_BLOCK_VALUES // (self.features + 1), 1)

    @own_settings()
    def _population(self, device: Any) -> "_Population":
        spreads = None if (self.spectrum == 1).all() else np.sqrt(self.spectrum)
        return _Population(jax.device_put(key_words(self.seed), device), self.theta, spreads, float(self.noise))

    def _on_the_host(self, device: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        population = self._population(device)
        for index, start in enumerate(range(0, self.rows, self._block_rows)):
            rows = min(self._block_rows, self.rows - start)
            X, y = np.empty((rows, self.features)), np.empty(rows)
            _fill_block(X, y, index, population)
            yield X, y

    def _made_on(self, device: Any, blocks: int, dtype: type = np.float64) -> Iterator[tuple[jax.Array, jax.Array]]:
        size, population = self._block_rows, self._population(device)
        for start in range(0, self.rows, size * blocks):
            with own_settings():
                count = min(size * blocks, self.rows - start)
                chunk = _blocks(count, size, dtype, jax.device_put(start // size, device), population)
            yield chunk


@lists_its_options
def synthetic(
    rows: int,
    features: int,
    *,
    condition: float = 1.0,
    spectrum: ArrayLike | None = None,
    theta: ArrayLike | None = None,
    intercept: bool = True,
    noise: float = 1.0,
    seed: Seed = 0,
) -> Synthetic:
    """y = θ₀ + Xθ₁…ₙ + noise·ε, with θ, ε and the rows of X drawn from normal distributions.

    Args:
        rows, features: the shape of X. No row is made until it is asked for.
        condition: the condition number of X's distribution; the Hessian's is its square. It comes from
            correlation between the columns, so scaling them doesn't remove it.
        spectrum: in place of `condition`, the eigenvalues of X's covariance, one for each feature.
        theta: the true θ, with the intercept first. Left out, it is drawn from the seed.
        intercept: False makes the θ₀ that is drawn 0.
        noise: the standard deviation of y about the hypothesis.
        seed: a whole number or a JAX key.

    >>> X, y = synthetic(1000, 3, noise=0.1).arrays()
    >>> X.shape
    (1000, 3)
    """
    check_count("rows", rows, 1, _MOST_ROWS)
    check_count("features", features, 1)
    check_number("condition", condition, lambda value: value >= 1, "at least 1")
    check_number("noise", noise, lambda value: value >= 0, "at least 0")
    seed = as_integer(seed)
    if spectrum is not None and condition != 1:
        raise ValueError("spectrum sets the condition number, so leave out condition")
    eigenvalues = _checked(
        "spectrum", np.geomspace(1, 1 / condition, features) ** 2 if spectrum is None else spectrum, features
    )
    if eigenvalues.min() < 0 or not eigenvalues.any():
        raise ValueError("spectrum holds variances, so none may be negative and one must be positive")
    if spectrum is not None:
        condition = math.sqrt(eigenvalues.max() / eigenvalues.min()) if eigenvalues.all() else math.inf
    if theta is None:
        theta = np.random.default_rng(seed).standard_normal(features + 1)
        theta[0] = theta[0] if intercept else 0
    elif not intercept and np.ravel(theta)[0]:
        raise ValueError("theta has the intercept first, which must be 0 with intercept=False")
    return Synthetic(
        rows=int(rows),
        features=int(features),
        condition=condition,
        noise=noise,
        seed=seed,
        theta=_checked("theta", theta, features + 1),
        spectrum=eigenvalues,
    )


def _checked(name: str, given: ArrayLike, count: int) -> np.ndarray:
    """A copy that can't be changed, so that the rows stay the same."""
    values = np.array(as_numbers(name, given), np.float64).reshape(np.shape(given))
    if values.shape != (count,):
        raise ValueError(f"{name} must hold {count} values; got shape {values.shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite")
    values.flags.writeable = False
    return values


class _Population(NamedTuple):
    seed: Array
    theta: np.ndarray
    spreads: np.ndarray | None  # along each eigenvector; None if all are 1
    noise: float


@partial(compiled, static=3)
def _blocks(
    rows: int, size: int, dtype: type, first: jax.Array, population: _Population
) -> tuple[jax.Array, jax.Array]:
    """These rows from the block numbered `first` on. Each block is written into its place, so none is held twice."""

    def with_block(index: Any, made: Any, count: int = size) -> Any:
        pairs = zip(made, _block(count, first + index, population), strict=True)
        return tuple(
            jax.lax.dynamic_update_slice_in_dim(whole, part.astype(dtype), index * size, 0) for whole, part in pairs
        )

    made = jnp.zeros((rows, len(population.theta) - 1), dtype), jnp.zeros(rows, dtype)
    whole, rest = divmod(rows, size)
    if whole:
        made = jax.lax.fori_loop(0, whole, with_block, made)
    return with_block(whole, made, rest) if rest else made


def _block(rows: int, index: jax.Array, population: _Population) -> tuple[Array, Array]:
    X = _traced_normals(population.seed, 2 * index, rows * (len(population.theta) - 1)).reshape(rows, -1)
    return _shaped(X, _traced_normals(population.seed, 2 * index + 1, rows), population, jax.scipy.fft)


def _fill_block(X: np.ndarray, y: np.ndarray, index: int, population: _Population) -> None:
    _fill_normals(X.reshape(-1), population.seed, 2 * index)
    _fill_normals(y, population.seed, 2 * index + 1)

    def shape(starts: Iterable[int]) -> None:
        for span in (slice(start, start + size) for start in starts):
            X[span], y[span] = _shaped(X[span], y[span], population, scipy.fft)

    size = max(CACHE_VALUES // X.shape[1], 1)
    in_threads(shape, range(0, len(X), size))


def _shaped(X: Array, errors: Array, population: _Population, fft: Any) -> tuple[Array, Array]:
    """X and y from standard normal numbers."""
    _, theta, spreads, noise = population
    if spreads is not None:
        # The cosine transform is orthogonal, mixes every column with every other, and needs no n × n matrix.
        X = fft.idct(X * spreads, norm="ortho", axis=1)
    return X, theta[0] + X @ theta[1:] + noise * errors


def _traced_normals(seed: Array, stream: Array, count: int) -> jax.Array:
    """The first `count` numbers of a seeded stream, inside a compiled program."""
    return _pieces(-(-count // _PIECE), seed, stream, 0)[:count].astype(jnp.float64)


@own_settings()
def _fill_normals(out: np.ndarray, seed: Array, stream: int) -> None:
    """Write those same numbers into a flat array on the host. They are made on the device that holds the seed."""
    count = next((count for count in _COUNTS if count * _PIECE >= len(out)), _COUNTS[-1])
    for start in range(0, len(out), count * _PIECE):
        made = compiled(_pieces, static=1)(count, seed, stream, start // _PIECE)
        out[start : start + len(made)] = jax.device_get(made)[: len(out) - start]


def _pieces(count: int, seed: Array, stream: int | Array, first: int | Array) -> jax.Array:
    return jax.vmap(_piece, (None, None, 0))(seed, stream, first + jnp.arange(count)).reshape(-1)


def _piece(seed: Array, stream: int | Array, index: Array) -> jax.Array:
    """Two float32 numbers from each hash: `jax.random.normal` takes one, and is three to six times as slow."""
    key = jax.random.fold_in(jax.random.fold_in(as_key(seed), stream), index)
    bits = jax.random.bits(key, (_PIECE // 2,), jnp.uint64)
    words = jnp.concatenate([bits.astype(jnp.int32), (bits >> 32).astype(jnp.int32)])
    uniform = ((words >> 8).astype(jnp.float32) + 0.5) * 2.0**-23  # 24 bits, strictly between -1 and 1
    return math.sqrt(2) * erfinv(uniform)
