"""Runs MOSS-TTS-Nano, a small GPT-2 with a local transformer."""
