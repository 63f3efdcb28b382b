"""MOSS-TTS, with a delay head or a local transformer."""
