"""HyperCLOVAX-SEED-Omni: one thinker writes text, units of speech and codes of pictures."""
