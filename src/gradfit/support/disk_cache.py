"""Compiled programs, kept on disk between runs. Any trouble here only means compiling afresh.

An entry is named by a hash of all that shapes its program, since nothing else would notice a stale one. Loading it
unpickles, so whoever can write an entry can run code as this user: only private folders and files are used.
"""

import dataclasses
import hashlib
import os
import pickle
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from inspect import unwrap
from operator import attrgetter
from pathlib import Path
from types import NoneType
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

MAX_BYTES = 2**28  # some hundreds of programs

_SUFFIX = ".program"
_DIGEST_BYTES = 32
_COVERED = re.compile(r"(gradfit|builtins|_operator|numpy|jax|optax)(\.\w+)*")  # modules whose code the key covers
_SETTINGS = sorted(jax.config.values)  # compiling imports more of JAX, with settings that a later run would lack


def program(jitted: Any, arguments: tuple[Any, ...], identity: Any, device: Any) -> Callable[..., Any]:
    """`jitted` for these arguments on this device. `identity` holds its function, its static values and its shapes."""
    try:
        entry = _folder() / f"{_key(identity, device)}{_SUFFIX}"
    except Exception:
        return jitted
    with suppress(Exception):
        return _load(entry, device)
    lowered = jitted.lower(*arguments)
    custom_calls = " ".join(re.findall(r"custom_call @(\S+)", lowered.as_text()))
    if "callback" in custom_calls:
        return jitted
    ready = lowered.compile()
    with suppress(Exception):
        _save(entry, ready, uses_lapack="lapack" in custom_calls)
    return ready


def _folder() -> Path:
    """Raises if there is none to use."""
    chosen = os.environ.get("GRADFIT_CACHE")
    # A program that came out of JAX's own cache can't be saved again: it would load, and then fail to run.
    if chosen == "0" or not _IMPORTED_SOURCE or jax.config.values["jax_compilation_cache_dir"]:
        raise LookupError("the cache is off")
    top = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gradfit")).expanduser()
    for folder in (top, top / "programs"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(folder.stat())
    return folder


def _require_private(status: os.stat_result) -> None:
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError("others can write here")


def _load(entry: Path, device: Any) -> Callable[..., Any]:
    with open(entry, "rb") as file:
        _require_private(os.fstat(file.fileno()))
        digest, contents = file.read(_DIGEST_BYTES), file.read()
    if digest != _digest(entry, contents):
        raise ValueError("the entry is damaged")
    (code, inputs, outputs), uses_lapack = pickle.loads(contents)
    if uses_lapack:
        _link_lapack()
    with suppress(OSError):
        os.utime(entry)
    return serialize_executable.deserialize_and_load(code, inputs, outputs, device.client, [device])


def _save(entry: Path, ready: Any, uses_lapack: bool) -> None:
    if _source() != _IMPORTED_SOURCE:  # this process may be running a mix of two versions
        return
    contents = pickle.dumps((serialize_executable.serialize(ready), uses_lapack))
    with tempfile.NamedTemporaryFile(dir=entry.parent, suffix=_SUFFIX, delete=False) as draft:
        draft.write(_digest(entry, contents) + contents)
    os.replace(draft.name, entry)
    statuses = {path: path.stat() for path in entry.parent.glob(f"*{_SUFFIX}")}
    total = 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):  # the most recently used first
        total += statuses[path].st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def _digest(entry: Path, contents: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + contents).digest()


@cache
def _link_lapack() -> None:
    """JAX finds LAPACK's routines only when it lowers a call to one. Before that, a loaded program would crash."""
    jax.jit(jax.lax.linalg.cholesky).trace(np.eye(1, dtype=np.float32)).lower(lowering_platforms=("cpu",))


def _key(identity: Any, device: Any) -> str:
    values = jax.config.values
    settings = [(name, values[name]) for name in _SETTINGS], os.environ.get("XLA_FLAGS")
    card = device.device_kind, device.client.platform_version, getattr(device, "compute_capability", None)
    libraries = sys.version, jax.__version__, np.__version__, _installed()
    described = _IMPORTED_SOURCE, libraries, _processor(), card, settings, _described(identity)
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _described(value: Any) -> Any:
    """In terms that are the same in every process. Raises for a user's function or class, which may have changed."""
    if value is None or value is NoneType or isinstance(value, str | int | float | np.generic | np.dtype | jax.Device):
        return value
    if isinstance(value, jax.tree_util.PyTreeDef):
        return _described((value.node_data(), value.children()))
    if isinstance(value, tuple | list):
        return _described(type(value)), [_described(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _described((type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))))
    name = f"{value.__module__}.{value.__qualname__}"
    named = attrgetter(value.__qualname__)(sys.modules[value.__module__])
    # Only a name that leads back to the value says all there is to it. A closure's or a bound method's doesn't.
    if not _COVERED.fullmatch(name) or unwrap(named) is not unwrap(value):
        raise LookupError(f"{name} is not ours")
    return name


@cache
def _installed() -> list[str]:
    return [version("jaxlib"), version("optax")]


@cache
def _processor() -> Any:
    try:
        text = Path("/proc/cpuinfo").read_text("utf-8")
    except OSError:  # a home folder may be shared between machines, so this one's name stands in
        return platform.uname()
    return os.cpu_count(), sorted(set(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", text, re.MULTILINE)))


def _source() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest() if files else ""


_IMPORTED_SOURCE = _source()
