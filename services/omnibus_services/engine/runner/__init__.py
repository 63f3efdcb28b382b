"""The autoregressive loops: prefill, decode and CUDA graphs."""
