"""The command line, the HTTP APIs, and `LLM`."""

from typing import TYPE_CHECKING, Any

from ..configs.errors import StartupError

if TYPE_CHECKING:
    from .errors import ApiError
    from .offline.llm import LLM

__all__ = ["LLM", "ApiError", "StartupError"]


def __getattr__(name: str) -> Any:
    """Every command imports this package, and most need no web stack."""
    if name == "LLM":
        from .offline.llm import LLM

        return LLM
    if name == "ApiError":
        from .errors import ApiError

        return ApiError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
