"""Routes for operators: probes, metrics, the status page's data, the workers, and the admin routes that steer them."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..engine.protocol.keys import cache_scope
from ..engine.protocol.messages import Drain, Role, SetRole
from ..router.errors import Unavailable
from ..router.registry import Worker
from ..router.router import Router
from .errors import ApiError, invalid


class RoleChange(msgspec.Struct, forbid_unknown_fields=True):
    role: Role


def operations(router: Router) -> APIRouter:
    routes = APIRouter(tags=["operations"])

    @routes.get("/health")
    async def health() -> Response:
        """200 only when a request can be served now."""
        return JSONResponse({"status": "ok"}) if router.ready else JSONResponse({"status": "no worker is ready"}, 503)

    @routes.get("/live")
    async def live() -> Response:
        """200 while the router runs, with or without workers."""
        return JSONResponse({"status": "ok"})

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/workers")
    async def workers() -> Response:
        described = [_describe(worker) for worker in router.workers]
        return JSONResponse({"workers": described, "same_arithmetic": router.workers.same_arithmetic})

    @routes.post("/workers/{worker_id}/drain")
    async def drain(worker_id: str) -> Response:
        """Stops sending the worker requests, and moves those that it has if another worker can take them."""
        return await _command(router, worker_id, Drain())

    @routes.post("/workers/{worker_id}/role")
    async def role(worker_id: str, request: Request) -> Response:
        """Takes `{"role": "prefill" | "decode" | "mixed"}`, and also ends a drain."""
        try:
            change = msgspec.json.decode(await request.body(), type=RoleChange)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise invalid('The body must be {"role": "prefill"}, or "decode" or "mixed".', "role") from None
        return await _command(router, worker_id, SetRole(change.role))

    return routes


def status_routes(router: Router) -> APIRouter:
    routes = APIRouter(tags=["operations"])

    @routes.get("/status")
    async def status() -> Response:
        """The router's totals and its workers, as the status page and `splitserve status` read them."""
        return Response(msgspec.json.encode(router.summary()), media_type="application/json")

    @routes.get("/timelines/{request_id}")
    async def timeline(request_id: str, request: Request) -> Response:
        """Where the time of one of the caller's own requests went. Add `?cache_salt=` if the request had one."""
        scope = cache_scope(request.state.tenant, request.query_params.get("cache_salt", ""))
        if (found := router.timelines.find(scope, request_id)) is None:
            raise ApiError(404, "No request of yours has lately ended under this X-Request-Id.", "request_not_found")
        return Response(msgspec.json.encode(found), media_type="application/json")

    return routes


async def _command(router: Router, worker_id: str, order: Drain | SetRole) -> Response:
    if (worker := router.workers.named(worker_id)) is None:
        raise ApiError(404, "No worker has this id; GET /workers lists them.", "worker_not_found")
    try:
        await router.command(worker, order)
    except Unavailable as error:
        raise ApiError(503, str(error), "unavailable") from None
    return JSONResponse(_describe(worker))


def _describe(worker: Worker) -> dict[str, Any]:
    return msgspec.to_builtins(worker.info) | msgspec.to_builtins(worker.status) | {"requests": len(worker.jobs)}
