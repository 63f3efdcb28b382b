"""Runs Vevo2."""
