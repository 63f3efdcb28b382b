"""Serves OpenAI's Realtime API, at /v1/realtime."""
