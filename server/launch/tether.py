"""A supervised worker's side of its tether: a socket to the launcher, which arrives as standard input."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ...configs.errors import StartupError

TETHER, STDERR = 0, 2
SHOW_CURSOR = b"\x1b[?25h"


@contextmanager
def tethered() -> Iterator[None]:
    """Ends this process when the launcher dies, however it dies, and leaves start-up errors for it to show once."""
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        yield
    except StartupError as error:
        os.write(TETHER, str(error).encode(errors="replace"))
        sys.exit(1)


def _exit_with_launcher() -> None:
    with suppress(OSError):
        os.read(TETHER, 1)  # the launcher never writes, so this returns when its end closes
    exit_now(1)


def exit_now(status: int) -> NoReturn:
    """Unwinds nothing, so it is safe at any moment; but a progress bar may have hidden the cursor."""
    with suppress(OSError):
        if os.isatty(STDERR):
            os.write(STDERR, SHOW_CURSOR)
    os._exit(status)
