"""Files that are made once for all of a host's workers, and that are safe to delete."""

import fcntl
import hashlib
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

from ...configs.errors import StartupError
from ...configs.folders import cache_folder


def cache_path(kind: str, key: str) -> Path:
    return cache_folder() / kind / hashlib.sha256(f"{version('splitserve')} {key}".encode()).hexdigest()[:32]


def cached_file(kind: str, key: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file for `key`. It appears whole or not at all, and a second process waits for the first to write it."""
    path = cache_path(kind, key)
    if path.exists():
        return path
    draft = path.with_suffix(".draft")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _write_whole(draft, path, write)
    except OSError as error:
        raise StartupError(f"cannot write to {path.parent}: {error.strerror}; set SPLITSERVE_CACHE_DIR") from None
    return path


def _write_whole(draft: Path, path: Path, write: Callable[[BinaryIO], object]) -> None:
    try:
        with draft.open("wb") as out:
            write(out)
            out.flush()
            os.fsync(out.fileno())
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
