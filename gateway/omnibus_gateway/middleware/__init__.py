"""The ASGI middleware that runs around every route."""
