"""Runs Stable Audio Open."""
