"""Relays between ipc:// sockets, with which a test delays or cuts traffic that it never reads."""

import math
import secrets
import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from support.cluster import Process


class Relay:
    """Whoever dials `address` reaches `target`. Replies are the bytes that come back from the target."""

    def __init__(self, address, target):
        self.address, self.target = address, target
        self.passed = self.held = 0  # bytes of replies: sent on in all, and waiting here now
        self._allowance = math.inf
        self._stalled = self._refusing = False
        self._sockets = set()
        self._changed = threading.Condition()
        self._listener = socket.create_server(_path(address), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, after=0):
        """Passes `after` more bytes of replies, and keeps the rest until `mend`."""
        self._set(_allowance=after)

    def stall(self):
        """Passes nothing in either direction until `mend`, and leaves the connections open."""
        self._set(_stalled=True)

    def cut(self):
        """Closes every connection, and new ones until `mend`. What was held is lost."""
        with self._changed:
            self._set(_refusing=True)
            _shut(*self._sockets)
            self._sockets.clear()

    def mend(self):
        self._set(_allowance=math.inf, _stalled=False, _refusing=False)

    def close(self):
        self.cut()
        _shut(self._listener)

    def _set(self, **state):
        with self._changed:
            vars(self).update(state)
            self._changed.notify_all()

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=[self._listener.accept()[0]], daemon=True).start()

    def _join(self, near):
        with near, socket.socket(socket.AF_UNIX) as far:
            if far.connect_ex(_path(self.target)):
                return
            with self._changed:
                if self._refusing:
                    return
                self._sockets |= {near, far}
            requests = threading.Thread(target=self._pump, args=[near, far, False], daemon=True)
            requests.start()
            self._pump(far, near, True)
            requests.join()
            with self._changed:
                self._sockets -= {near, far}

    def _pump(self, source, sink, replies):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                while data:
                    count = self._admit(source, len(data), replies)
                    sink.sendall(data[:count])
                    data = data[count:]
        _shut(source, sink)

    def _admit(self, source, size, replies):
        """Waits until some of `size` bytes may pass, and returns how many."""

        def may_pass():
            return not self._stalled and (self._allowance or not replies)

        with self._changed:
            self.held += size * replies
            self._changed.wait_for(lambda: may_pass() or source not in self._sockets)
            self.held -= size * replies
            if source not in self._sockets:
                raise ConnectionAbortedError
            if replies:
                size = min(size, self._allowance)
                self._allowance -= size
                self.passed += size
            return size


class RelayedWorker(NamedTuple):
    process: Process
    router_link: Relay
    kv_link: Relay  # what other workers dial to fetch from this one


@contextmanager
def relayed_workers(cluster, *roles):
    """Starts a worker in each role and waits for them. Their relays outlive their restarts."""
    with ExitStack() as relays:
        workers = []
        for role in roles:
            base = f"ipc://{cluster.folder}/{secrets.token_hex(3)}"
            router = relays.enter_context(closing(Relay(f"{base}-router", cluster.router_address)))
            kv = relays.enter_context(closing(Relay(f"{base}-relay", f"{base}-kv")))
            links = ["--router", router.address, "--kv-listen", kv.target, "--kv-advertise", kv.address]
            workers.append(RelayedWorker(cluster.start_worker(role, links), router, kv))
        cluster.wait_ready()
        yield workers


def _path(address):
    return address.removeprefix("ipc://")


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
