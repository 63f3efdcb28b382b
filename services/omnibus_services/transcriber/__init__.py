"""The `transcriber` stage: speech to text."""
