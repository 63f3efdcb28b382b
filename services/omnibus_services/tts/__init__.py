"""Holds the `tts` stage, and a folder for each of its families."""
