"""Higgs Audio. Its versions share a codec and a delay pattern, and differ in their backbones and prompts."""
