"""Runs Qwen3-TTS: a talker, a code predictor and a 12 Hz codec."""
