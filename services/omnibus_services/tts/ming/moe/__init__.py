"""Runs the Ming-TTS whose backbone is a mixture of experts."""
