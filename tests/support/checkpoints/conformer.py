"""The tensors of WeNet's conformer layers."""

from tests.support.checkpoints.layouts import linear


def layer_norm_shapes(name, width):
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def conformer_shapes(name, layers, width, inner, heads, taps=None):
    """With `taps`, each layer has a convolution module."""
    layer = linear("feed_forward.w_1", inner, width) | linear("feed_forward.w_2", width, inner)
    for part in ("q", "k", "v", "out", "pos"):
        layer |= linear(f"self_attn.linear_{part}", width, width, bias=part != "pos")
    layer |= {f"self_attn.pos_bias_{part}": (heads, width // heads) for part in "uv"}
    for norm in ("norm_mha", "norm_ff", *(("norm_conv", "norm_final", "conv_module.norm") if taps else ())):
        layer |= layer_norm_shapes(norm, width)
    if taps:
        layer |= linear("conv_module.pointwise_conv1", 2 * width, width, 1)
        layer |= linear("conv_module.depthwise_conv", width, 1, taps)
        layer |= linear("conv_module.pointwise_conv2", width, width, 1)
    return {f"{name}.{n}.{part}": shape for n in range(layers) for part, shape in layer.items()}
