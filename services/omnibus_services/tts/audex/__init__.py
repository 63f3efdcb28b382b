"""Serves NVIDIA's Audex 2B, which speaks English in one voice."""
