"""Puts the HTTP application together."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..configs.api import ApiConfig
from ..configs.checkpoint import Checkpoint
from ..configs.http import HttpConfig
from ..configs.limits import ServingLimitsConfig
from ..router.router import Router
from .api import install
from .middleware.access import Access
from .middleware.body import BodyLimits
from .middleware.journal import Journal
from .operations import operations, status_routes
from .page import page_routes


def build_app(
    checkpoint: Checkpoint, router: Router, http: HttpConfig, limits: ServingLimitsConfig, api: ApiConfig
) -> ASGIApp:
    app = FastAPI(title="splitserve", docs_url=None, redoc_url=None)  # both pages load scripts from elsewhere
    install(app, checkpoint, router, limits, api)
    app.include_router(operations(router))
    app.include_router(status_routes(router))
    app.router.routes += page_routes()
    guarded = Access(BodyLimits(app, http), http)
    if http.allowed_origins:
        exposed = ["x-request-id", "retry-after"]
        guarded = CORSMiddleware(guarded, http.allowed_origins, ["GET", "POST"], ["*"], expose_headers=exposed)
    return Journal(guarded, router.metrics)
