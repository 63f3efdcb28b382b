"""Runs GLM-TTS."""
