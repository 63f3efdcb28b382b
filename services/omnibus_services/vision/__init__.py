"""Implements the `vision` stage: images from a prompt, by any of diffusers' text-to-image pipelines."""
