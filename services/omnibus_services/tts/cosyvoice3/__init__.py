"""CosyVoice3."""
