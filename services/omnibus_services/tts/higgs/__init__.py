"""Higgs Audio. Its versions share a codec and a delay head, and differ in their backbones and prompts."""
