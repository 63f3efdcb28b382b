"""Serves Audex 2B as a text-to-audio (TTA) model, which makes the sound that a caption describes."""
