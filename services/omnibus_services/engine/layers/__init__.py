"""Holds network layers that several model families use."""
