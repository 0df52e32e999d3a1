"""Settings of the processes themselves."""

from typing import Literal, Self

from pydantic import Field, model_validator

from .settings import Settings


class LaunchConfig(Settings):
    """The workers to start."""

    prefill: int | None = Field(None, ge=0, le=256, description="Prefill workers; 1 unless --mixed is given")
    decode: int | None = Field(None, ge=0, le=256, description="Decode workers; 1 unless --mixed is given")
    mixed: int = Field(0, ge=0, le=256, description="Workers that do both phases")

    @property
    def roles(self) -> list[str]:
        """One entry per worker."""
        usual = 0 if self.mixed else 1
        counts = (("prefill", self.prefill), ("decode", self.decode), ("mixed", self.mixed))
        return [role for role, count in counts for _ in range(usual if count is None else count)]

    @model_validator(mode="after")
    def _has_a_worker(self) -> Self:
        if not self.roles:
            raise ValueError("--prefill, --decode and --mixed are all 0; `splitserve router` runs a router alone")
        return self


class RayConfig(Settings):
    """Where the workers run, if not on this host."""

    ray: str | None = Field(
        None, pattern=r"^(auto|[^/]+:\d{1,5})$", description="Place the workers on this Ray cluster: HOST:PORT, or auto"
    )


class LogConfig(Settings):
    """Logging."""

    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="Least severe line to log")
