"""Serves IndexTTS 2.5 and IndexTTS 2."""
