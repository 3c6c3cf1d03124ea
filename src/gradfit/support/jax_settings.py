"""The JAX settings that gradfit's own code needs. They are local to a thread, and kept from the user's code."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")

_ARITHMETIC = (
    (jax.default_matmul_precision, "highest"),  # a GPU would otherwise round float32 products to three digits
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.threefry_partitionable, True),  # JAX's default; the other setting draws other numbers from a seed
)
_HOST = (
    (jax.enable_x64, True),
    (jax.debug_nans, False),  # a run that diverges, and an error that is not known yet, are not finite by design
    (jax.debug_infs, False),
)
_GUARDS = ("host_to_device", "device_to_device", "device_to_host")


class _Scope(ExitStack):
    """Settings that can be left and entered again."""

    def __init__(self, settings: Iterable[tuple[Any, Any]]) -> None:
        super().__init__()
        self._settings = settings

    def enter(self) -> "_Scope":
        """Only what differs, since each setting costs a small fit a per cent of its time."""
        for setting, value in self._settings:
            if setting.value != value:
                self.enter_context(setting(value))
        if any(getattr(jax.config, f"jax_transfer_guard_{direction}") for direction in _GUARDS):
            self.enter_context(jax.transfer_guard("allow"))
        return self


_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("scopes", default=())


@contextmanager
def arithmetic() -> Iterator[None]:
    """What the mathematics assumes. Unlike `own_settings`, this is safe under a caller's `jit`, `vmap` or `grad`."""
    with _Scope(_ARITHMETIC).enter():
        yield


@contextmanager
def own_settings(device: Any = None) -> Iterator[None]:
    """For work on the host's side: `arithmetic` in 64 bits, with new arrays on `device`. Never yield inside it."""
    placement = () if device is None else ((jax.default_device, device),)
    with _Scope((*_ARITHMETIC, *_HOST, *placement)).enter() as scope:
        token = _scopes.set((*_scopes.get(), scope))
        try:
            yield
        finally:
            _scopes.reset(token)


@contextmanager
def users_settings() -> Iterator[None]:
    """Step out of every `own_settings` that this thread is in."""
    scopes = _scopes.get()
    token = _scopes.set(())
    for scope in reversed(scopes):
        scope.close()
    try:
        yield
    finally:
        for scope in scopes:
            scope.enter()
        _scopes.reset(token)


def in_users_settings(items: Iterable[Item]) -> Iterator[Item]:
    """The items of a user's iterable, made just as they would be outside gradfit."""
    with users_settings():
        iterator = iter(items)
    while True:
        with users_settings():
            try:
                item = next(iterator)
            except StopIteration:
                return
        yield item
