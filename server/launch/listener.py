"""The HTTP socket. It opens first, so that a port in use or a bad certificate shows before anything loads."""

import errno
import ipaddress
import socket
import ssl

from ...configs.errors import StartupError
from ...configs.http import HttpConfig
from ...engine.protocol.addresses import family_of, netloc

BACKLOG = 4096


def open_listener(settings: HttpConfig) -> socket.socket:
    if settings.ssl_certfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, "")
        except OSError as error:
            raise StartupError(f"--ssl-certfile and --ssl-keyfile are not a certificate and its key: {error}") from None
    try:
        return socket.create_server((settings.host, settings.port), family=family_of(settings.host), backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {settings.port} is in use; choose another with --port") from None
        raise StartupError(f"cannot listen on --host {settings.host}: {error.strerror}") from None


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address((host or "").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def dialable(address: str, host: str | None = None) -> str:
    """How to reach a URL or ZMQ address that may name every interface: as `host`, or else from this host."""
    for wildcard, loopback in (("0.0.0.0", "127.0.0.1"), ("*", "127.0.0.1"), ("[::]", "::1")):
        address = address.replace(f"//{wildcard}:", f"//{netloc(host or loopback, '')}")
    return address


def url_of(settings: HttpConfig) -> str:
    return dialable(f"{'https' if settings.ssl_certfile else 'http'}://{netloc(settings.host, settings.port)}")
