"""Decodes a codec or a vocoder while its frames still arrive."""
