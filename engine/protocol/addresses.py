"""Names, and addresses of both IP versions."""

import socket
from urllib.parse import urlsplit

from ...configs.errors import StartupError


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def netloc(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_and_port(address: str) -> tuple[str, int]:
    try:
        url = urlsplit(address)
        if url.hostname and url.hostname.encode("idna") and url.port:
            return url.hostname, url.port
    except ValueError:
        pass
    raise StartupError(f"{address} is not an address like tcp://host:port or tcp://[::1]:port")


def look_up(address: str) -> list[str]:
    """The numeric addresses that a ZMQ address stands for now, if any: its IPv4 ones, or else its IPv6 ones."""
    if not address.startswith("tcp://"):
        return [address]
    name, port = host_and_port(address)
    try:
        hosts = {str(found[0]) for *_, found in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)}
    except OSError:
        return []
    ipv4 = {host for host in hosts if family_of(host) == socket.AF_INET}
    return [f"tcp://{netloc(host, port)}" for host in sorted(ipv4 or hosts)]
