"""Which devices there are, and arrays that lie on a GPU or are sharded over several devices."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradfit.linalg import Array
from gradfit.support.jax_settings import own_settings
from gradfit.support.programs import compiled

CUDA_INSTALL = 'pip install ".[cuda]"'
# Up to here a CPU factors the covariance, or takes a compressed step, sooner than a GPU can be asked and heard from.
MOST_HOST_COLUMNS = 512


class JaxDevice(Protocol):
    """One of `jax.devices()`."""

    @property
    def platform(self) -> str: ...


Device: TypeAlias = Literal["cpu", "gpu"] | JaxDevice


def find_device(device: Any) -> Any:
    if device is None or isinstance(device, jax.Device):
        return device
    try:
        return jax.local_devices(backend=device)[0]
    except (RuntimeError, TypeError):
        message = f"device {device!r} is not available; JAX has {jax.local_devices()}"
    if device in ("gpu", "cuda"):
        message += f". For an NVIDIA GPU, run {CUDA_INSTALL} in gradfit's folder, and leave JAX_PLATFORMS unset"
    raise ValueError(message)


def default_device() -> Any:
    """Where JAX would put a new array."""
    return find_device(jax.config.jax_default_device) or jax.local_devices()[0]  # type: ignore[attr-defined]


def on_device(device: Any) -> AbstractContextManager[None]:
    """Makes it the default within `own_settings`. None leaves the default as it is."""
    return nullcontext() if device is None or device == default_device() else own_settings(device)


@cache
def cpu_devices() -> tuple[Any, ...]:
    """Empty where JAX has no CPU backend, as with JAX_PLATFORMS=cuda."""
    try:
        return tuple(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return ()


def cpu_device() -> Any:
    """None if there is none."""
    return next(iter(cpu_devices()), None)


def is_in_host_memory(values: jax.Array) -> bool:
    """Whether it is on one CPU device, so that NumPy can read it where it lies."""
    first, *others = values.devices()
    return not others and first in cpu_devices()


class DeviceBand(NamedTuple):
    """Consecutive rows, and the device that works on them."""

    start: int
    stop: int
    device: Any


def bands(X: Array, device: Any) -> list[DeviceBand]:
    """One for each shard's rows. `device`, if given, works on them all."""
    if not isinstance(X, jax.Array):
        return [DeviceBand(0, X.shape[0], device)]
    homes = {shard.index[0].indices(len(X))[:2]: shard.device for shard in X.addressable_shards}
    return [DeviceBand(start, stop, device or home) for (start, stop), home in sorted(homes.items())]


def lies_in_place(X: Array, device: Any) -> bool:
    """Whether each band already lies whole on the device that works on it."""
    if not isinstance(X, jax.Array):
        return False
    return X.sharding.shard_shape(X.shape)[1] == X.shape[1] and (device is None or X.devices() == {device})


def in_turns(whole: list[DeviceBand], size: int) -> Iterator[DeviceBand]:
    """The bands cut into blocks of this many rows. The devices take turns, so that all stay busy."""
    for offset in range(0, max(band.stop - band.start for band in whole), size):
        for start, stop, device in whole:
            if start + offset < stop:
                yield DeviceBand(start + offset, min(start + offset + size, stop), device)


def take_rows(values: Array, start: int, stop: int, device: Any = None) -> jax.Array:
    """Rows of a matrix on one device, read from just the shards that hold them. A whole shard is not copied."""
    if not isinstance(values, jax.Array):
        return jax.device_put(values[start:stop], device)
    pieces: dict[int, dict[int, jax.Array]] = {}
    for shard in sorted(values.addressable_shards, key=lambda shard: shard.device != device):
        (top, bottom, _), left = shard.index[0].indices(len(values)), shard.index[1].start or 0
        if top < stop and start < bottom and left not in pieces.setdefault(top, {}):
            device, first = device or shard.device, max(start, top)
            count = min(stop, bottom) - first
            piece = shard.data if count == bottom - top else _some_rows(count, shard.data, first - top)
            pieces[top][left] = jax.device_put(piece, device)
    grid = [[piece for _, piece in sorted(band.items())] for _, band in sorted(pieces.items())]
    return grid[0][0] if len(grid) == len(grid[0]) == 1 else _joined(grid)


def placed_like(X: jax.Array, values: Array) -> jax.Array:
    """`values`, which has X's rows, placed as X's rows are. X itself stays where it is."""
    sharding = X.sharding
    if isinstance(sharding, NamedSharding):
        # On a mesh with explicit axes, which is JAX's default, the gradient of the cost would raise.
        mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        sharding = NamedSharding(mesh, sharding.spec if values is X else PartitionSpec(*tuple(sharding.spec)[:1]))
    return jax.device_put(values, sharding)


@partial(compiled, static=1)
def _some_rows(count: int, values: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(values, start, count)


_joined = compiled(jnp.block)
