"""Runs Higgs Audio. Its versions share a codec and a delay pattern, but not their backbones or prompts."""
