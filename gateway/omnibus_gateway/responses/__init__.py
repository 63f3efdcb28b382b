"""Turns a job's frames into HTTP responses and WebSocket messages."""
