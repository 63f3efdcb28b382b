"""Torch blocks that models share."""
