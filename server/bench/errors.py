"""The error that the benchmark shows as one line."""


class BenchError(Exception):
    """Bad input, or a reply that cannot be counted. The message names the cause."""
