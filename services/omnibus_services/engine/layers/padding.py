"""Tells a batch's frames from its padding."""

import torch
from torch import Tensor


def valid_frames(hidden: Tensor, lengths: Tensor) -> Tensor:
    """Return [rows, time, 1], which is false where `hidden`, [rows, time, width], is padding."""
    return (torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None])[..., None]
