"""The `audio-decoder` stage: speech from the units that a thinker writes."""
