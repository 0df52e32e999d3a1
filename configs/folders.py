"""Where splitserve keeps sockets and caches."""

import os
import stat
import tempfile
from pathlib import Path

from .errors import StartupError


def runtime_folder() -> Path:
    """A folder that only this user can enter, which is what keeps ipc:// sockets private."""
    folder = Path(os.environ.get("SPLITSERVE_RUNTIME_DIR") or Path(tempfile.gettempdir(), f"splitserve-{os.getuid()}"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise StartupError(f"{folder} must be a folder of yours with mode 0700; or set SPLITSERVE_RUNTIME_DIR")
    return folder


def cache_folder() -> Path:
    """Holds only what can be made again, so it is safe to delete."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "splitserve")
    return Path(os.environ.get("SPLITSERVE_CACHE_DIR") or default)


def local_router_address(port: int = 8000) -> str:
    """Where the router that serves HTTP on `port` listens for workers, unless told otherwise."""
    return f"ipc://{runtime_folder()}/router-{port}"
