"""Starts a stack's processes and keeps them running."""
