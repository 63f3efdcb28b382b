"""The OpenAI-compatible gateway: it turns HTTP into requests on NATS, and frames into responses."""
