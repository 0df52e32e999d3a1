"""Files that are made once for all of a host's workers, and that are safe to delete."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

from ...configs.errors import StartupError
from ...configs.folders import cache_folder

NAME_DIGITS = 32
UNUSED_SECONDS = 30 * 86400


def cache_path(kind: str, key: str) -> Path:
    return cache_folder() / kind / hashlib.sha256(f"{version('splitserve')} {key}".encode()).hexdigest()[:NAME_DIGITS]


def cached_file(kind: str, key: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file for `key`. It appears whole or not at all, and a second process waits for the first to write it."""
    path = cache_path(kind, key)
    if path.exists():
        with suppress(OSError):  # a cache may be read-only
            os.utime(path)
        return path
    draft = path.with_suffix(".draft")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _prune(path.parent)
                _write_whole(draft, path, write)
    except OSError as error:
        raise StartupError(f"cannot write to {path.parent}: {error.strerror}; set SPLITSERVE_CACHE_DIR") from None
    return path


def _prune(folder: Path) -> None:
    """Deletes what no worker has started with for a month. One that still maps such a file keeps its contents."""
    for file in folder.glob("[0-9a-f]" * NAME_DIGITS):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > UNUSED_SECONDS:
                file.unlink()


def _write_whole(draft: Path, path: Path, write: Callable[[BinaryIO], object]) -> None:
    try:
        with draft.open("wb") as out:
            write(out)
            out.flush()
            os.fsync(out.fileno())
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
