"""Runs VoxCPM2: two language models, a flow head and a VAE."""
