"""Implements the `image-decoder` stage: images from the discrete codes that a thinker generates."""
