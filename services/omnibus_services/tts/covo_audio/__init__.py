"""Runs Covo-Audio, which speaks an answer to its input."""
