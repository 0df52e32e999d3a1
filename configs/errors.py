"""The error that start-up shows as one line."""


class StartupError(Exception):
    """Something the operator can fix. The message names the cause and, where there is one, the flag."""
