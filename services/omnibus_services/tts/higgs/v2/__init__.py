"""Runs Higgs Audio v2."""
