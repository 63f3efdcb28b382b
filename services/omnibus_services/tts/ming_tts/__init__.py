"""Runs Ming-TTS, in its dense variant."""
