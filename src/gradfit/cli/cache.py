"""Keeping compiled code between runs of the command."""

import os
import platform
from pathlib import Path


def use_compilation_cache() -> None:
    """Whoever can write to the cache can run code as this user, so it is used only if it is private."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not hasattr(os, "getuid"):
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradfit"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):  # no home to write to; compiling afresh only takes longer
        return
    if status.st_uid == os.getuid() and not status.st_mode & 0o077:
        # Entries depend on the CPU, and a home folder may be shared between machines.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / platform.node())
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
