"""Runs HyperCLOVAX-SEED-Omni, whose thinker generates text, speech units and image codes."""
