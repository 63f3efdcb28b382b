"""Describes the HTTP API, and serves that description at /docs."""
