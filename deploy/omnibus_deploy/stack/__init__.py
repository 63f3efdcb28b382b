"""Reads stack files, and holds the ones that ship with Omnibus."""
