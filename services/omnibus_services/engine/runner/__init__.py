"""Holds the autoregressive loops: prefill, decode and CUDA graphs."""
