"""The tensors of Vocos and of the factorised quantizer, under Amphion's names."""

from tests.support.checkpoints.layouts import linear


def backbone(name, inputs, width, inner, layers):
    shapes = linear(f"{name}.embed", width, inputs, 7)
    norms = [f"{name}.norm", f"{name}.final_layer_norm"]
    for block in (f"{name}.convnext.{n}" for n in range(layers)):
        shapes |= linear(f"{block}.dwconv", width, 1, 7) | {f"{block}.gamma": (width,)}
        shapes |= linear(f"{block}.pwconv1", inner, width) | linear(f"{block}.pwconv2", width, inner)
        norms.append(f"{block}.norm")
    return shapes | {f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")}


def projected_backbone(name, channels, width, inner, layers):
    """A codec's encoder or decoder is a backbone, and a linear layer back to its input's width."""
    return backbone(f"{name}.0", channels, width, inner, layers) | linear(f"{name}.1", channels, width)


def vocoder(mels, width, inner, layers, n_fft):
    """Put a Hann window in place of the `head.istft.window` that is drawn."""
    head = linear("head.out", n_fft + 2, width) | {"head.istft.window": (n_fft,)}
    return backbone("backbone", mels, width, inner, layers) | head


def quantizer(name, channels, codes, code_width=8):
    name = f"{name}.quantizers.0"
    shapes = {f"{name}.codebook.weight": (codes, code_width)}
    for part, outputs, inputs in (("in", code_width, channels), ("out", channels, code_width)):
        parts = {"weight_g": (outputs, 1, 1), "weight_v": (outputs, inputs, 1), "bias": (outputs,)}
        shapes |= {f"{name}.{part}_project.{key}": shape for key, shape in parts.items()}
    return shapes
