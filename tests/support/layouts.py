"""Random checkpoints in a published layout, from the names and shapes of its tensors."""

import json
import math
import zlib
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from omnibus_services.engine.devices import Placement
from omnibus_services.engine.weights import Weights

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


def sizes_of(config):
    """As `transformer` takes them."""
    keys = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
    )
    return [config[key] for key in (*keys, "head_dim")]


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


def profiles(folder, model_type, **voices):
    """A `custom_voice_dir`. Each voice is its entry in the manifest, with its tensors among the keys."""
    entries = {}
    for name, voice in voices.items():
        held = {
            key: torch.as_tensor(value).contiguous()
            for key, value in voice.items()
            if not isinstance(value, str)
        }
        save_file(held, folder / f"{name.lower()}.safetensors")
        entries[name] = {key: value for key, value in voice.items() if key not in held}
    manifest = {"schema_version": 1, "model_type": model_type, "voices": entries}
    (folder / "custom_voice_manifest.json").write_text(json.dumps(manifest))
    return folder


def empty_weights(monkeypatch, shapes):
    """`Weights` on the meta device, of a file with tensors of these names and shapes."""
    readers = {name: partial(torch.empty, shape, device="meta") for name, shape in shapes.items()}
    monkeypatch.setattr("omnibus_services.engine.weights._readers", lambda _: readers)
    return Weights(Path("model.safetensors"), Placement(torch.device("meta"), torch.bfloat16, graphs=False))


def billions(shapes):
    return round(sum(map(math.prod, shapes.values())) / 1e9, 2)
