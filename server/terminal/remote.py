"""The server that a command talks to: where it is, and one clear line for each way in which a call fails."""

import os
import re
import ssl
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec

from ...configs.errors import StartupError
from ...configs.http import HttpConfig
from ...configs.sources import Sources
from ..bench.client import ModelList
from ..flags import Parser, command_parser
from ..launch.listener import is_loopback, url_of

T = TypeVar("T")
TIMEOUT = httpx.Timeout(5, read=60)  # a stream's keep-alive comments come far more often
# Control characters but for tab and newline, and the marks that reorder a line.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Complaint(msgspec.Struct):
    message: str


class Refusal(msgspec.Struct):
    error: Complaint


def inert(text: str) -> str:
    """Spells out whatever a terminal would obey. It goes by single characters, so text may be cut anywhere."""
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def remote_parser(command: str, usage: str) -> Parser:
    parser = command_parser(command, usage)
    flag = parser.add_argument_group("Server").add_argument
    flag("--url", help=f"Where it is [{url_of(HttpConfig.model_validate({}))}]")
    flag("--api-key", metavar="KEY", help="Its key, if it wants one [SPLITSERVE_API_KEY]")
    flag("--config", type=Path, metavar="FILE", help="Its YAML file, to take both from")
    return parser


class Remote:
    def __init__(self, options: Namespace) -> None:
        given = {"api_key": [options.api_key]} if options.api_key else {}
        settings = Sources(given, os.environ, options.config).build(HttpConfig)
        self.url = _checked(options.url or url_of(settings))
        keys = [key.get_secret_value() for key in settings.api_key[:1]]
        if not all(key.isprintable() for key in keys):
            raise StartupError("the API key holds a control character, such as a line break")
        self._http = httpx.Client(
            base_url=self.url,
            headers=[(b"authorization", f"Bearer {key}".strip().encode()) for key in keys],
            timeout=TIMEOUT,
            # The system's certificates, or SSL_CERT_FILE. Loading them takes a while, and plain HTTP has no use for it.
            verify=self.url.scheme == "https" and ssl.create_default_context(),
            trust_env=not is_loopback(self.url.host),  # no proxy can reach this host's loopback
        )

    def get(self, path: str, kind: type[T]) -> T:
        with self.call("GET", path) as response:
            return msgspec.json.decode(response.read(), type=kind)

    def model_name(self) -> str:
        return inert(", ".join(model.id for model in self.get("v1/models", ModelList).data))

    @contextmanager
    def call(self, method: str, path: str, body: Any = None) -> Iterator[httpx.Response]:
        """Yields a 200 response. Leaving closes it, which tells the server to stop."""
        try:
            with self._http.stream(method, path, json=msgspec.to_builtins(body)) as response:
                if response.status_code != httpx.codes.OK:
                    raise StartupError(self._explain(response))
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise StartupError(f"cannot reach {self.url} ({error}); run `splitserve up`, or give --url") from None
        except httpx.HTTPError as error:
            raise StartupError(f"{self.url} stopped answering ({inert(str(error))})") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise StartupError(f"{self.url} does not answer as splitserve does; check --url") from None

    def _explain(self, response: httpx.Response) -> str:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            problem = "refused the API key" if "authorization" in self._http.headers else "needs an API key"
            return f"{self.url} {problem}; set SPLITSERVE_API_KEY, or give --api-key"
        try:
            reason = inert(msgspec.json.decode(response.read(), type=Refusal).error.message)
        except msgspec.DecodeError:  # from a proxy, or from some other server
            reason = httpx.codes.get_reason_phrase(response.status_code)
        return f"{response.url} answered {response.status_code}: {reason}"


def _checked(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL as error:
        raise StartupError(f"--url: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or not 0 <= (url.port or 0) <= 65535:
        raise StartupError("--url takes http://HOST:PORT or https://HOST:PORT")
    return url
