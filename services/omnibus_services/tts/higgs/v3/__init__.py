"""Higgs Audio v3."""
