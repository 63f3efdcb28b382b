"""Runs the dense Ming-TTS."""
