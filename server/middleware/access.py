"""Who may call what. Every route is closed unless it is named here, so a new one is safe by default."""

import hashlib
import ipaddress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...configs.http import HttpConfig
from ..errors import ApiError
from ..launch.listener import is_loopback
from ..page import FILES
from .journal import refuse

PUBLIC = {"/health", "/live", *FILES}
ADMIN_PREFIX = "/workers/"
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Access:
    def __init__(self, app: ASGIApp, settings: HttpConfig) -> None:
        self._app = app
        self._settings = settings
        # Looking up digests leaks nothing about a key through timing, and a digest doubles as the tenant's name.
        self._tenants = {_digest(key.get_secret_value().encode()) for key in settings.api_key}
        self._admin = settings.admin_key and _digest(settings.admin_key.get_secret_value().encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not _is_public(scope):
            headers = Headers(scope=scope)
            keys = _offered_keys(headers)
            try:
                self._check_origin(headers)
                scope["state"]["tenant"] = self._tenant(keys)
                if scope["path"].startswith(ADMIN_PREFIX):
                    self._check_admin(scope, headers, keys)
            except ApiError as error:
                return await refuse(error, scope, receive, send)
        await self._app(scope, receive, send)

    def _check_origin(self, headers: Headers) -> None:
        """CORS alone only hides the answer from a page: a browser still sends it a plain POST."""
        origin, allowed = headers.get("origin"), self._settings.allowed_origins
        if origin is None or origin in allowed or "*" in allowed:
            return
        # A page can point its own DNS name at our address, which makes it look like ours. It cannot know a key.
        exposed = is_loopback(self._settings.host) or not self._tenants
        if not _is_own_page(headers) or (exposed and not _names_address(headers)):
            raise ApiError(403, "This web origin is not in the server's --allowed-origins.", "origin_not_allowed")

    def _tenant(self, keys: list[str]) -> str:
        if not self._tenants:
            return ""
        for key in keys:
            if key in self._tenants or key == self._admin:
                return key
        raise _unauthorized("Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.")

    def _check_admin(self, scope: Scope, headers: Headers, keys: list[str]) -> None:
        if self._admin is None:
            direct = is_loopback((scope.get("client") or [None])[0]) and not any(h in headers for h in PROXY_HEADERS)
            if not (direct and is_loopback(_host(headers)) and ("origin" not in headers or _is_own_page(headers))):
                raise ApiError(403, "Without --admin-key, only loopback callers may use this route.", "admin_only")
        elif not keys:
            raise _unauthorized("This route needs the admin key.")
        elif self._admin not in keys:
            raise ApiError(403, "This route needs the admin key.", "admin_only")


def _is_public(scope: Scope) -> bool:
    """Any other method may bring a body, with which a stranger could fill the room that all bodies share."""
    return scope["path"] in PUBLIC and scope["method"] in ("GET", "HEAD")


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _offered_keys(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [_digest(key.encode("latin-1")) for key in keys if key]


def _is_own_page(headers: Headers) -> bool:
    return headers["origin"].partition("://")[2] == headers.get("host")


def _host(headers: Headers) -> str:
    host = headers.get("host", "")
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _names_address(headers: Headers) -> bool:
    """As opposed to a name, whose owner chooses what it stands for."""
    try:
        return _host(headers) == "localhost" or bool(ipaddress.ip_address(_host(headers)))
    except ValueError:
        return False


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
