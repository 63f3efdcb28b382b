"""Ming-TTS, the dense one."""
