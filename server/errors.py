"""The error that a client sees, in the envelope that its SDK expects."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

# Messages quote what the client sent, which can be as long as its body.
MAX_MESSAGE_LENGTH = 1000
KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message[:MAX_MESSAGE_LENGTH]
        self.code = code
        self.param = param and param[:MAX_MESSAGE_LENGTH]
        self.headers = headers

    def for_openai(self) -> dict[str, Any]:
        kind = self._kind(ours="server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = self._kind(ours="overloaded_error" if self.status == 503 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def _kind(self, ours: str) -> str:
        return ours if self.status >= 500 else KINDS.get(self.status, "invalid_request_error")


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, "invalid_value", param)


def unsupported(what: str, param: str) -> ApiError:
    return ApiError(400, f"{what} is not supported", "unsupported_parameter", param)


def error_response(path: str, error: ApiError) -> Response:
    envelope = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    return Response(msgspec.json.encode(envelope), error.status, error.headers, "application/json")
