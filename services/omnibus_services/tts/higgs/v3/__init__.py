"""Runs Higgs Audio v3."""
