"""Holds the HTTP and WebSocket routes, one module for each route family."""
