"""Holds the KV cache: its memory, its size and its prefix cache."""
