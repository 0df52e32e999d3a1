"""Settings of the OpenAI and Anthropic endpoints."""

from typing import Annotated

from pydantic import Field

from .settings import Settings


class ApiConfig(Settings):
    """How the model appears to clients."""

    served_model_name: str | None = Field(
        None, min_length=1, description="The model's name in the API; by default MODEL as given"
    )
    stream_keepalive: float = Field(10.0, ge=0.05, description="Seconds between the comments that keep a stream open")
    allowed_media_domains: list[Annotated[str, Field(pattern=r"^([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:[0-9]+)?$")]] = (
        Field([], description="A host, or host:port, from which image URLs may be fetched")
    )
