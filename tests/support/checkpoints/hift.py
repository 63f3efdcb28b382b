"""HiFT vocoders with random weights, in the causal and the centred form."""

import torch

from tests.support.checkpoints.layouts import linear, normed, scale, tensors


def _block(name, width, taps):
    shapes = {}
    for part in (f"{half}.{n}" for half in (1, 2) for n in range(3)):
        shapes |= normed(f"{name}.convs{part}", width, width, taps, bias=width)
        shapes[f"{name}.activations{part}.alpha"] = (width,)
    return shapes


def hift_shapes(size, causal=False):
    width = 32 if size == "tiny" else 512
    shapes = linear("m_source.l_linear", 1, 9) | linear("f0_predictor.classifier", 1, width)
    shapes |= normed("conv_pre", width, 80, 5 if causal else 7, bias=width)
    for n in range(0, 10, 2):
        shapes |= normed(
            f"f0_predictor.condnet.{n}", width, *((width, 3) if n else (80, 3 + causal)), bias=width
        )
    for n, (up, down, taps) in enumerate(((16, 30, 7), (11, 6, 7), (7, 1, 11))):
        width //= 2
        shapes |= normed(f"ups.{n}", *((width, 2 * width) if causal else (2 * width, width)), up, bias=width)
        shapes |= linear(f"source_downs.{n}", width, 18, down) | _block(f"source_resblocks.{n}", width, taps)
        for kernel, kernel_taps in enumerate((3, 7, 11)):
            shapes |= _block(f"resblocks.{3 * n + kernel}", width, kernel_taps)
    return shapes | normed("conv_post", 18, width, 7, bias=18)


def hift_tensors(size, causal=False):
    """The audio is not clipped, and its pitch is low and sometimes voiced."""
    weights = scale(
        tensors(hift_shapes(size, causal), torch.float32),
        tame=(r"convs2.*original0|conv_post.*original0", 1 / 4),
        sometimes_voiced=(r"classifier\.weight", 32),
    )
    return {name: tensor + name.endswith("alpha") for name, tensor in weights.items()}
