"""The ways to decode a codec or a vocoder while its frames still arrive."""
