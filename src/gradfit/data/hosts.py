"""Several processes, each with its own rows. JAX carries the bytes; only compressed data travels."""

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from gradfit.data.compressed import Compressed
from gradfit.data.given import merged
from gradfit.support.jax_settings import own_settings

Mergeable = TypeVar("Mergeable")  # as `Compressed` is: with `+`, `to_bytes` and `from_bytes`

HEARTBEAT_SECONDS = 20  # a silent process is given up for dead after this long
_ROUND_SECONDS = 1.0  # of reading between two exchanges, which is long beside an exchange
_WORKING, _DONE, _FAILED = range(3)


def connect(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> int:
    """Join the other processes, unless the program already has, and return this one's id.

    Under Slurm or Open MPI no argument is needed.
    """
    if jax.distributed.is_initialized():
        return jax.process_index()
    # JAX's preemption service would swallow SIGTERM. The setting is read only while joining.
    preemption = jax.config.values["jax_enable_preemption_service"]
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            # Left to itself, JAX would listen on every interface.
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator,
            cluster_detection_method=None if None in (coordinator, processes, process_id) else "deactivate",
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"could not join the other processes ({error}); start under Slurm, or give the coordinator's "
            "address, the number of processes and this one's id before any other use of JAX"
        ) from None
    finally:
        jax.config.update("jax_enable_preemption_service", preemption)
    return jax.process_index()


def fail_everywhere(error: Exception) -> None:
    """Raise in every process, in place of this one's share of `merged_across_hosts`."""

    def failing() -> Iterator[Compressed]:
        yield from ()
        raise error

    with own_settings():  # as in the others' `fit`; without 64 bits this one's messages would have another size
        merged_across_hosts(failing(), Compressed)


def merged_across_hosts(
    parts: Iterator[Mergeable], kind: Any, described: Callable[[bool], dict[str, Any]] = lambda has_rows: {}
) -> Mergeable:
    """Every process's rows, merged in the same order everywhere. If one fails or options differ, all raise.

    The processes compare notes about once a second, so none reads on for long after another has failed.
    """
    own: Any = None
    state, payload, failure = _WORKING, b"", None
    for turn in itertools.count():
        deadline = time.monotonic() + _ROUND_SECONDS
        try:
            while state == _WORKING and time.monotonic() < deadline:
                part = next(parts, None)
                if part is None:
                    state, payload = _DONE, b"" if own is None else own.to_bytes()
                else:
                    own = part if own is None else own + part
        except Exception as error:
            state, payload, failure = _FAILED, str(error).encode(errors="replace"), error
        states = _gather(np.array([state], np.int64))[:, 0]
        if (states == _FAILED).any():
            break
        if turn == 0:  # by now each process has found its own options valid
            description = json.dumps(described(own is not None))
            _require_same([json.loads(data) for data in _gather_bytes(description.encode())])
        if (states == _DONE).all():
            break
    payloads = _gather_bytes(payload)
    for process in np.flatnonzero(states == _FAILED):
        raise ValueError(f"process {process}: {payloads[process].decode()}") from failure
    return merged(kind.from_bytes(data) for data in payloads if data)


def _require_same(descriptions: list[dict[str, Any]]) -> None:
    first: dict[str, tuple[int, Any]] = {}  # option → the first process that has a say in it, and its value
    for process, description in enumerate(descriptions):
        for name, value in description.items():
            other, expected = first.setdefault(name, (process, value))
            if isinstance(value, list) and isinstance(expected, list):  # two trials; machines may round differently
                is_same = np.allclose(value, expected, rtol=1e-6, atol=0, equal_nan=True)
            else:
                is_same = value == expected
            if not is_same:
                shown = f" ({expected} and {value})" if isinstance(value, str) and isinstance(expected, str) else ""
                raise ValueError(f"{name} differs between processes {other} and {process}{shown}; give all the same")


def _gather_bytes(payload: bytes) -> list[bytes]:
    sizes = _gather(np.array([len(payload)], np.int64))[:, 0]
    padded = _gather(np.frombuffer(payload.ljust(max(sizes.max(), 1), b"\0"), np.uint8))
    return [data[:size].tobytes() for data, size in zip(padded, sizes, strict=True)]


def _gather(values: np.ndarray) -> np.ndarray:
    try:
        return np.asarray(process_allgather(values)).reshape(-1, len(values))
    except (RuntimeError, ValueError) as error:
        raise ConnectionError(f"lost contact with another process, so nothing was fitted: {error}") from None
