"""A seed is a whole number or a JAX key. `jax.random.key(3)` and 3 are the same seed."""

import numbers
from collections.abc import Iterable
from typing import TypeAlias

import jax
import numpy as np

from gradfit.core.arrays import Array
from gradfit.core.checks import check_count

Seed: TypeAlias = int | jax.Array


def key_words(seed: Seed) -> Array:
    """The two 32-bit words of the seed's key. The seed may be traced."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.ndim:
        return jax.random.key_data(seed)[-2:]
    if isinstance(seed, jax.Array | np.ndarray) and seed.shape == (2,) and seed.dtype == np.uint32:
        return seed  # from jax.random.PRNGKey
    if isinstance(seed, jax.core.Tracer):
        return jax.numpy.array([0, seed], np.uint32)
    check_count("seed", seed, 0, 2**64 - 1)
    return np.array(divmod(int(seed), 2**32), np.uint32)


def as_key(words: Array) -> jax.Array:
    """The generator is named, so that a user's choice of another doesn't change our numbers."""
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def fixed_normals(like: Array) -> jax.Array:
    """Random numbers that are the same in every run, for probing a matrix."""
    return jax.random.normal(as_key(key_words(0)), like.shape, like.dtype)


def as_integer(seed: Seed) -> int:
    high, low = jax.device_get(key_words(seed)).tolist()
    return int(high * 2**32 + low)


def listed_seeds(seeds: object) -> list[int]:
    """From a count, or from the seeds themselves."""
    if isinstance(seeds, numbers.Integral):
        check_count("seeds", seeds, 1)
        return list(range(seeds))
    listed = [as_integer(seed) for seed in seeds] if isinstance(seeds, Iterable) else []
    if not listed:
        raise ValueError(f"seeds must be a count, or one or more whole numbers; not {seeds!r}")
    return listed
