"""Implements denoising and flow matching."""
