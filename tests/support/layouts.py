"""Random checkpoints in a published layout, from the names and shapes of its tensors."""

import json
import math
import zlib

import torch
from safetensors.torch import save_file

_NEAR_ONE = ("norm.weight", "cluster_usage", "scale_embed.weight", "initialized", "weight_g")
_TABLES = ("embedding", "embed_tokens", "embed_sum", "special_token")


def linear(name, outputs, inputs, *taps, bias=True):
    return {f"{name}.weight": (outputs, inputs, *taps)} | ({f"{name}.bias": (outputs,)} if bias else {})


def attention(name, width, heads, shared_heads, size):
    sizes = {"q": heads, "k": shared_heads, "v": shared_heads}
    shapes = {f"{name}.self_attn.{part}_proj.weight": (n * size, width) for part, n in sizes.items()}
    shapes[f"{name}.self_attn.o_proj.weight"] = (width, heads * size)
    return shapes | {f"{name}.{norm}_layernorm.weight": (width,) for norm in ("input", "post_attention")}


def transformer(name, layers, width, inner, heads, shared_heads, size, more=None):
    shapes = {f"{name}.norm.weight": (width,)}
    for layer in (f"{name}.layers.{index}" for index in range(layers)):
        shapes |= attention(layer, width, heads, shared_heads, size)
        shapes |= {f"{layer}.mlp.{part}_proj.weight": (inner, width) for part in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj.weight"] = (width, inner)
        shapes |= {f"{layer}.{part}": shape for part, shape in (more or {}).items()}
    return shapes


def drawn(name, shape):
    """It follows from the name alone. Each layer keeps its input's scale, so that none can go unnoticed."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if name.endswith(_NEAR_ONE) or (name.endswith("alpha") and len(shape) == 3):
        return (1 + 0.1 * values).abs()
    if name.endswith((".scale", "gamma")):
        return 0.5 + 0.1 * values
    if len(shape) == 1 or name.endswith("bias_embed.weight"):
        return 0.1 * values
    return values if any(table in name for table in _TABLES) else values.div_(math.prod(shape[1:]) ** 0.5)


def tensors(shapes, dtype):
    """Of bfloat16's precision in any dtype, so that a last bit of another CPU's dice changes nothing."""
    return {name: drawn(name, shape).bfloat16().to(dtype) for name, shape in shapes.items()}


def save(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
