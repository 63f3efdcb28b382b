"""Voxtral TTS."""
