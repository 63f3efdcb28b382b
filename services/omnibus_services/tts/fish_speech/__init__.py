"""Runs Fish Speech S2."""
