"""Settings of `splitserve batch`."""

from pathlib import Path

from pydantic import Field

from .settings import Settings


class BatchConfig(Settings):
    """Where requests come from, and where their results go."""

    input_file: Path | None = Field(None, description="Requests, as JSON lines in OpenAI's batch format")
    output_file: Path | None = Field(None, description="Results, in the same order; an unfinished file is continued")
