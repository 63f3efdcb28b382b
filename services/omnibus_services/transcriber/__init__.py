"""Implements the `transcriber` stage: speech to text."""
