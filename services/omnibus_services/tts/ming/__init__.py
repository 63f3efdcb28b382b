"""Runs the Ming speech models, which share a flow head, a VAE and a prompt."""
