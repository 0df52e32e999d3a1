"""A follower's process. It lives exactly as long as its leader, which also decides when a signal has been obeyed."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from ..protocol.messages import HEARTBEAT_SECONDS


def _show_life() -> None:
    with suppress(OSError):  # the tether breaks when the leader ends, however it ends
        while os.write(sys.stdin.fileno(), b"."):
            time.sleep(HEARTBEAT_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_show_life, daemon=True).start()

    from .follower import follow  # torch takes seconds to import

    with suppress(EOFError, ConnectionError):
        follow(Connection(int(sys.argv[1])))
    os._exit(1)
