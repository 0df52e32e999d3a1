"""Settings of placement, queueing and failover."""

from typing import Literal

from pydantic import Field

from .settings import Settings


class RouterConfig(Settings):
    """How the router places requests."""

    listen: str | None = Field(None, description="ZMQ address that workers dial; by default a private ipc:// socket")
    policy: Literal["cache_aware", "least_loaded", "round_robin"] = Field(
        "cache_aware", description="How to choose among workers; cache_aware follows prefixes while load allows"
    )
    affinity_blocks: int = Field(500_000, ge=1, description="Most blocks whose whereabouts cache_aware remembers")
    max_queued_requests: int = Field(2048, ge=1, description="Most requests waiting for a first token; then 429")
    max_queued_tokens: int = Field(16_000_000, ge=1, description="Most prompt tokens in those requests; then 429")
    failover_grace: float = Field(60.0, ge=0, description="Seconds that a request waits when no worker is left")
    otlp_traces_endpoint: str | None = Field(
        None, pattern="^https?://", description="OTLP/HTTP address for spans, such as http://localhost:4318/v1/traces"
    )
