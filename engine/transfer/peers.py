"""Connections to the workers that KV is fetched from."""

import time
from collections.abc import Callable

import zmq

from ..protocol.messages import Source

IDLE_SECONDS = 60


class Peer:
    def __init__(self, source: Source, dial: Callable[[str], zmq.Socket]) -> None:
        self.source = source
        self.socket = dial(source.kv_address)
        # Readable once the connection drops or fails, which saves waiting out a dead peer's silence.
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        self.used_at = time.monotonic()
        self.takes_handles = True  # until one fails to open

    @property
    def broken(self) -> bool:
        return bool(self.monitor.poll(0))

    @property
    def idle(self) -> bool:
        return time.monotonic() - self.used_at > IDLE_SECONDS

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close()
