"""Prepares text for a speech model."""
