"""Implements the `audio-decoder` stage: speech from the discrete units that a thinker generates."""
