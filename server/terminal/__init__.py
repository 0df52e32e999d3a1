"""`splitserve chat` and `splitserve status`: clients of a running server."""
