"""Holds the ASGI middleware that runs around every route."""
