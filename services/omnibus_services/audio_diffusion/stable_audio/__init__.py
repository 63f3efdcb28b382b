"""Stable Audio Open."""
