"""Decodes, checks and post-processes audio and images."""
