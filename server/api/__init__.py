"""The OpenAI and Anthropic endpoints."""

from collections.abc import Awaitable, Callable

import msgspec
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ...configs.api import ApiConfig
from ...configs.checkpoint import Checkpoint
from ...configs.limits import ServingLimitsConfig
from ...router.router import Router
from ..errors import ApiError, error_response
from ..processing.processor import DataProcessor
from ..processing.task import Json
from .bodies import Body
from .chat import ChatBody, ChatWriter
from .completions import CompletionBody, CompletionWriter
from .endpoints import Endpoints
from .messages import MessagesBody, MessagesWriter
from .reply import CLIENT_LEFT, ROUTER_ERRORS, note_error
from .responses import ResponsesBody, ResponsesWriter
from .tokenize import DetokenizeBody, TokenizeBody
from .writer import Writer, encode

Handler = Callable[[Request], Awaitable[Response]]


def install(
    app: FastAPI, checkpoint: Checkpoint, router: Router, limits: ServingLimitsConfig, settings: ApiConfig
) -> None:
    """Adds the routes and the exception handlers."""
    name = settings.served_model_name or checkpoint.settings.model
    endpoints = Endpoints(DataProcessor(checkpoint, limits, settings.allowed_media_domains), router, name, settings)
    bodies: dict[str, type] = {}

    def post(path: str, summary: str, kind: type, handler: Handler) -> None:
        bodies[path] = kind
        app.add_api_route(path, handler, methods=["POST"], name=summary)

    def generating(path: str, summary: str, kind: type[Body], writer: type[Writer]) -> None:
        async def handler(request: Request) -> Response:
            return await endpoints.generate(kind, writer, request)

        post(path, summary, kind, handler)

    def answering(path: str, summary: str, kind: type, answer: Callable[[bytes], Json]) -> None:
        async def handler(request: Request) -> Response:
            return Response(encode(await endpoints.off_loop(answer, request)), media_type="application/json")

        post(path, summary, kind, handler)

    generating("/v1/chat/completions", "Chat completion", ChatBody, ChatWriter)
    generating("/v1/completions", "Completion", CompletionBody, CompletionWriter)
    generating("/v1/responses", "Response", ResponsesBody, ResponsesWriter)
    generating("/v1/messages", "Message", MessagesBody, MessagesWriter)
    answering("/v1/messages/count_tokens", "Count tokens", MessagesBody, endpoints.count_tokens)
    answering("/tokenize", "Tokenize", TokenizeBody, endpoints.tokenize)
    answering("/detokenize", "Detokenize", DetokenizeBody, endpoints.detokenize)
    app.add_api_route("/v1/models", endpoints.list_models, response_model=None)
    app.add_api_route("/v1/models/{model:path}", endpoints.get_model, response_model=None)
    _describe_bodies(app, bodies)
    for kind in (ApiError, HTTPException, ClientDisconnect, *ROUTER_ERRORS):
        app.add_exception_handler(kind, _show_error)


async def _show_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        hint = "The base URL ends in /v1 for OpenAI's clients, and does not for Anthropic's."
        error = ApiError(404, f"Nothing is at {request.scope['path'][:200]}. {hint}")
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail, headers=error.headers)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(CLIENT_LEFT, "The client left before it had sent its request")
    return error_response(request.scope["path"], note_error(request.scope, error))


def _describe_bodies(app: FastAPI, bodies: dict[str, type]) -> None:
    """FastAPI does not read these bodies, so it does not know their schemas."""
    describe_routes = app.openapi

    def describe() -> Json:
        document = describe_routes()
        schemas, components = msgspec.json.schema_components(
            bodies.values(), ref_template="#/components/schemas/{name}"
        )
        document.setdefault("components", {}).setdefault("schemas", {}).update(components)
        for path, schema in zip(bodies, schemas, strict=True):
            content = {"application/json": {"schema": schema}}
            document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        return document

    app.openapi = describe
