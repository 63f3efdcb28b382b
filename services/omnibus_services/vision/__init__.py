"""The `vision` stage: pictures from a prompt, by any text-to-image pipeline of diffusers."""
