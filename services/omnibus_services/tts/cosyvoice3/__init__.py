"""Runs CosyVoice3."""
