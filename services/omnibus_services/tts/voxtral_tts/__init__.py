"""Runs Voxtral TTS."""
