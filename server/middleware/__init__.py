"""What every HTTP request passes through. Plain ASGI, so that a streamed chunk pays almost nothing for it."""
