"""The server without a port: `LLM` for Python, and `splitserve batch` for files."""
