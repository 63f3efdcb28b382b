"""Implements the `audio-diffusion` stage: sound effects and music from a text prompt."""
