"""Denoising and flow matching."""
