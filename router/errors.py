"""Why a request was not served. Each message is fit to show to the client."""


class Overloaded(Exception):
    """The queue is full."""

    retry_after = 1  # seconds


class Unavailable(Exception):
    """No worker can take the request, or carry it on."""


class Rejected(Exception):
    """A worker found the request itself at fault."""
