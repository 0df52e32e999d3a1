"""Settings of the HTTP listener: where it is, who may call it, and how much they may send."""

from typing import Annotated, Self

from pydantic import ByteSize, Field, FilePath, SecretStr, model_validator

from .settings import Settings

Key = Annotated[SecretStr, Field(min_length=1)]


class HttpConfig(Settings):
    """The HTTP listener."""

    host: str = Field("127.0.0.1", min_length=1, description="Address to listen on; 0.0.0.0 is every interface")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on; 0 picks a free one")
    api_key: list[Key] = Field([], description="A key that clients must send; each has its own prefix cache")
    admin_key: Key | None = Field(None, description="The key for admin routes; without one they are loopback only")
    ssl_certfile: FilePath | None = Field(None, description="PEM certificate chain; turns on HTTPS")
    ssl_keyfile: FilePath | None = Field(None, description="PEM private key, if it is not in --ssl-certfile")
    allowed_origins: list[Annotated[str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/]*)$")]] = Field(
        [], description="A web origin that may call the API, such as https://chat.example, or *"
    )
    max_body_size: ByteSize = Field(ByteSize(8 << 20), gt=0, description="Largest request body; then 413")
    max_total_body_size: ByteSize = Field(
        ByteSize(1 << 30), gt=0, description="Most bytes in the bodies of all open requests; then 429"
    )
    drain_timeout: float = Field(120.0, ge=0, description="Seconds that open requests get to finish after SIGTERM")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        if self.max_body_size > self.max_total_body_size:
            raise ValueError("--max-body-size is more than --max-total-body-size")
        return self
