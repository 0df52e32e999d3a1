"""ZMQ sockets that are safe by default: ipc:// relies on its folder's mode, and tcp:// on the cluster key."""

import hashlib
import hmac
from collections.abc import Iterator
from functools import cached_property

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from ...configs.errors import StartupError
from ...configs.settings import LinkConfig
from .messages import MAX_FRAME_BYTES

MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)  # what decoding a stranger's bytes raises
QUEUED_MESSAGES = 100_000
MESSAGES_PER_POLL = 10_000
LONGEST_RETRY_MS = 600_000


class Sockets:
    """Makes a process's sockets and closes them all at the end. Wrap one in `zmq.asyncio.Socket` to await it."""

    def __init__(self, settings: LinkConfig) -> None:
        self._settings = settings
        self._context = zmq.Context()
        self._authenticator: ThreadAuthenticator | None = None

    def listen(self, address: str, encrypt: bool = True) -> zmq.Socket:
        """A ROUTER socket whose sends raise `zmq.ZMQError` where a plain one would drop the message."""
        socket = self._socket(zmq.ROUTER, address)
        socket.router_mandatory = True
        if _is_tcp(address):
            self._authenticate()
            if encrypt:
                socket.curve_secretkey, socket.curve_server = self._secret("server"), True
            else:
                socket.plain_server = True
        try:
            socket.bind(address)
        except zmq.ZMQError as error:
            raise StartupError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
        return socket

    def dial(self, address: str, encrypt: bool = True, queue: bool = True) -> zmq.Socket:
        """A DEALER socket, which connects and reconnects in the background, and meanwhile may `queue` its sends."""
        socket = self._socket(zmq.DEALER, address)
        socket.immediate = not queue
        if _is_tcp(address):
            if encrypt:
                socket.curve_serverkey = zmq.curve_public(self._secret("server"))
                socket.curve_secretkey = self._secret("client")
                socket.curve_publickey = zmq.curve_public(self._secret("client"))
            else:
                socket.plain_username, socket.plain_password = b"worker", self._secret("password")
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            raise StartupError(f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}") from None
        return socket

    def close(self) -> None:
        if self._authenticator is not None:
            self._authenticator.stop()
        self._context.destroy()

    def callback(self, domain: str, key: bytes) -> bool:
        """Tells pyzmq's authenticator whether a CURVE client holds the cluster key."""
        return hmac.compare_digest(key, zmq.curve_public(self._secret("client")))

    def _socket(self, kind: int, address: str) -> zmq.Socket:
        socket = self._context.socket(kind)
        socket.ipv6 = address.startswith("tcp://[")  # if always on, it would turn IPv4 addresses into mapped ones
        # Left alone, TCP retries ever more rarely during a partition, and so stays silent long after one has healed.
        socket.tcp_maxrt = socket.connect_timeout = min(int(1000 * self._settings.peer_timeout), LONGEST_RETRY_MS)
        socket.linger = 0
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.sndhwm = socket.rcvhwm = QUEUED_MESSAGES
        return socket

    def _authenticate(self) -> None:
        password = self._secret("password").decode()
        if self._authenticator is None:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback(credentials_provider=self)
            self._authenticator.configure_plain(passwords={"worker": password})

    def _secret(self, purpose: str) -> bytes:
        return z85.encode(hmac.digest(self._root_secret, purpose.encode(), "sha256"))

    @cached_property
    def _root_secret(self) -> bytes:
        if (key := self._settings.cluster_key) is None:
            raise StartupError("tcp:// links need a secret: set SPLITSERVE_CLUSTER_KEY to one value on every host")
        return hashlib.scrypt(key.get_secret_value().encode(), salt=b"splitserve", n=2**14, r=8, p=1)


def arrivals(socket: zmq.Socket) -> Iterator[list[zmq.Frame]]:
    """The messages that are here now; a flood is left for the next call, so it cannot hold up a step."""
    for _ in range(MESSAGES_PER_POLL):
        if not socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:  # pyright: ignore[reportOperatorIssue]
            return
        yield socket.recv_multipart(copy=False)


def offer(socket: zmq.Socket, *frames: bytes | memoryview) -> bool:
    """Sends without waiting, and returns False if the peer is gone or its queue is full."""
    try:
        socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
    except zmq.ZMQError:
        return False
    return True


def _is_tcp(address: str) -> bool:
    # An abstract socket (ipc://@name) has no folder to protect it.
    if not address.startswith(("ipc://", "tcp://")) or address.startswith("ipc://@"):
        raise StartupError(f"{address} is not an address like ipc:///path/to/socket or tcp://host:port")
    return address.startswith("tcp://")
