"""Gets the bytes that image URLs name: from the URL itself, or from a host that the operator has listed."""

import asyncio
import base64
from collections.abc import Collection
from functools import cached_property
from ssl import SSLContext

import httpx

from ..errors import ApiError, invalid
from .task import ImagePart

MAX_IMAGE_BYTES = 48 << 20  # of a request's images together; its message to a worker must hold them and the prompt
FETCH_SECONDS = 10  # for a request's images together
MAX_REDIRECTS = 5


class ImageUrls:
    def __init__(self, domains: Collection[str]) -> None:
        self._domains = {domain.lower() for domain in domains}

    def read(self, parts: list[ImagePart]) -> list[bytes]:
        """Blocks, so it is for a thread that has no event loop."""
        files = [_inline(part) if _is_inline(part) else bytearray() for part in parts]
        if remote := [(part, file) for part, file in zip(parts, files, strict=True) if not _is_inline(part)]:
            for part, _ in remote:
                self._permitted(part.url, part)
            asyncio.run(self._fetch_all(remote, files))
        _check_size(files, parts[0])
        return [bytes(file) for file in files]

    async def _fetch_all(self, remote: list[tuple[ImagePart, bytearray]], files: list[bytearray]) -> None:
        # A body is taken as it is sent, so that a small one cannot inflate past the limit.
        headers = {"Accept-Encoding": "identity", "User-Agent": "splitserve"}
        async with httpx.AsyncClient(headers=headers, timeout=None, verify=self._tls, trust_env=False) as client:
            deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
            for part, file in remote:
                try:
                    async with asyncio.timeout_at(deadline):
                        await self._fetch(client, part, file, files)
                except TimeoutError:
                    raise _unfetched(part, f"the limit of {FETCH_SECONDS} s ran out") from None
                except (httpx.HTTPError, httpx.InvalidURL) as error:
                    raise _unfetched(part, type(error).__name__) from None

    async def _fetch(self, client: httpx.AsyncClient, part: ImagePart, file: bytearray, files: list[bytearray]) -> None:
        url = part.url
        for _ in range(1 + MAX_REDIRECTS):
            async with client.stream("GET", self._permitted(url, part)) as response:
                if response.next_request is not None:
                    url = str(response.next_request.url)
                    continue
                if response.status_code != 200:
                    raise _unfetched(part, f"its host answered {response.status_code}")
                async for piece in response.aiter_raw():
                    file += piece
                    _check_size(files, part)
                return
        raise _unfetched(part, f"it redirects more than {MAX_REDIRECTS} times")

    def _permitted(self, text: str, part: ImagePart) -> httpx.URL:
        """The parsed URL is what gets fetched, so the check and the client cannot read it differently."""
        try:
            url = httpx.URL(text)
        except (httpx.InvalidURL, ValueError):
            raise _unfetched(part, "its URL is malformed") from None
        if url.scheme not in ("http", "https"):
            raise _unfetched(part, "its URL must start with data:, http: or https:")
        if (host := url.netloc.decode()) not in self._domains:
            raise _unfetched(part, f"{host} is not in this server's --allowed-media-domains; send a data URL")
        return url

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx.create_ssl_context()


def _is_inline(part: ImagePart) -> bool:
    return part.url[:5].lower() == "data:"


def _inline(part: ImagePart) -> bytearray:
    """The file's own header says what it is; clients often state the wrong media type."""
    header, _, payload = part.url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError
        return bytearray(base64.b64decode("".join(payload.split()), validate=True))
    except ValueError:
        raise invalid(
            f"An `{part.type}` part is not valid base64, as in data:image/png;base64,...", part.param
        ) from None


def _check_size(files: list[bytearray], part: ImagePart) -> None:
    if sum(map(len, files)) > MAX_IMAGE_BYTES:
        raise invalid(f"The request's images take more than the limit of {MAX_IMAGE_BYTES} bytes", part.param)


def _unfetched(part: ImagePart, reason: str) -> ApiError:
    return invalid(f"An `{part.type}` part was not fetched: {reason}", part.param)
