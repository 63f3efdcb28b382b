"""The OpenAI-compatible gateway turns HTTP into requests on NATS, and frames into responses."""
