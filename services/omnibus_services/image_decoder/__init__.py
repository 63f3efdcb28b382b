"""The `image-decoder` stage: pictures from the codes that a thinker writes."""
