"""HyperCLOVAX-SEED-Omni checkpoints in the published layout, with random weights."""
