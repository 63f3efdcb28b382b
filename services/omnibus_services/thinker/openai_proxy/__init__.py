"""Implements a thinker that proxies to another OpenAI-compatible server."""
