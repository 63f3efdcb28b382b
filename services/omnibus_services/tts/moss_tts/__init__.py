"""Runs MOSS-TTS, with a delay pattern or a local transformer."""
