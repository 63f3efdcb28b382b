"""Runs Whisper."""
