"""A thinker that is another OpenAI-compatible server."""
