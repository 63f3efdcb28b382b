"""Runs MOSS-TTS-Realtime, which reads its text a token a frame while it speaks."""
