"""The OpenAI-compatible gateway: HTTP to a request on NATS, and frames to a response."""
