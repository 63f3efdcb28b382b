"""Holds the connection to NATS, and the requests in flight on it."""
