"""Weights for checkpoints that are made on the spot."""

import zlib

import torch


def drawn(module, seed=0):
    """Draw each tensor from the seed and its name, at a scale at which every layer affects the result."""
    for name, tensor in module.named_parameters():
        generator = torch.Generator().manual_seed(seed + zlib.crc32(name.encode()))
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("weight_g"):
            tensor.data = 0.6 + 0.05 * noise
        elif name.endswith(("bias", "alpha", "beta")):
            tensor.data = 0.1 * noise
        elif tensor.ndim == 1:
            tensor.data = 1 + 0.1 * noise
        else:
            tensor.data = noise / tensor[0].numel() ** 0.5
    return module.eval()
