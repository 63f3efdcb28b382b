"""The `audio-diffusion` stage: a sound from its description."""
