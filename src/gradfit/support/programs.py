"""gradfit's compiled programs, in a cache of bounded size.

`jax.jit` keeps a program for every shape that it meets. Each holds hundreds of memory maps, and Linux ends a process
at 65,530. So each shape gets a jitted function of its own, and dropping that function frees its program alone.
"""

import os
import threading
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import jax

from gradfit.support import disk_cache

MAX_PROGRAMS = 64  # at up to 450 memory maps each, this leaves over half of them to the user

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def compiled(function: Callable[Arguments, Returned], static: int = 0) -> Callable[Arguments, Returned]:
    """As `jax.jit`, for positional arguments. The first `static` of them are compiled into the program."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        arrays, structure = jax.tree.flatten(arguments[static:])
        types = tuple(map(_type_of, arrays))
        return _program(function, arguments[:static], structure, types, _device_of(arrays))(*arguments[static:])

    return call  # type: ignore[return-value]


class _Program:
    """For one set of shapes. It is loaded or compiled at its first call, once, however many threads are waiting."""

    def __init__(self, function: Callable[..., Any], static: tuple[Hashable, ...], *signature: Any) -> None:
        _refuse_forked_process()
        self.jitted = jax.jit(partial(function, *static))
        self._identity, self._device = (function, static, signature), signature[-1]
        self._ready: dict[Hashable, Callable[..., Any]] = {}
        self._lock = threading.RLock()

    def __call__(self, *arguments: Any) -> Any:
        if self._device is None or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self.jitted(*arguments)
        settings = (jax.enable_x64.value, jax.default_matmul_precision.value, jax.default_device.value)
        with self._lock:
            if settings not in self._ready:
                self._ready[settings] = disk_cache.program(self.jitted, arguments, self._identity, self._device)
        return self._ready[settings](*arguments)


_program = lru_cache(maxsize=MAX_PROGRAMS)(_Program)


def _type_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return value.shape, value.dtype, value.weak_type, value.committed
    return getattr(value, "shape", ()), getattr(value, "dtype", type(value)), False, False


def _device_of(values: list[Any]) -> Any:
    """Where a program of these runs. None under a transformation, or on several devices: `jax.jit` sees to those."""
    arrays = [value for value in values if isinstance(value, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return None
    places = {array.sharding for array in arrays if array.committed}
    if not places:
        default = jax.default_device.value
        return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    place = places.pop()
    return (
        None
        if places or place.num_devices > 1 or isinstance(place, jax.sharding.NamedSharding)
        else next(iter(place.device_set))
    )


def _refuse_forked_process() -> None:
    """A fork doesn't copy the threads that JAX compiles with, so it would wait for them for ever."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "JAX can't compile in a process that was forked after JAX had started; "
            "start the workers with multiprocessing.get_context('spawn')"
        )


@cache
def _first_process() -> int:
    return os.getpid()
