"""Random checkpoints in a published layout, from the names and shapes of its tensors."""

import io
import json
import math
import re
import zlib
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights, flatten

_NEAR_ONE = ("norm.weight", "cluster_usage", "scale_embed.weight", "initialized", "weight_g")
_NEAR_ONE += ("norm1.weight", "norm2.weight", "ln_1.weight", "ln_2.weight", "ln_f.weight", "original0")
_NEAR_ONE += ("norm_final.weight",)
_NEAR_ONE += ("norm_mha.weight", "norm_ff.weight", "norm_conv.weight")
# These are the gains and variances of CAM++, and a variance that stands alone.
_BATCH_NORMS = re.compile(r"((head|xvector)\..*)?(running_var|bn[12]\.weight|shortcut\.1\.weight)")
_TABLES = ("embedding", "embed_tokens", "embed_sum", "special_token")


def linear(name, outputs, inputs, *taps, bias=True):
    return {f"{name}.weight": (outputs, inputs, *taps)} | ({f"{name}.bias": (outputs,)} if bias else {})


def attention(name, width, heads, kv_heads, size):
    sizes = {"q": heads, "k": kv_heads, "v": kv_heads}
    shapes = {f"{name}.self_attn.{part}_proj.weight": (n * size, width) for part, n in sizes.items()}
    shapes[f"{name}.self_attn.o_proj.weight"] = (width, heads * size)
    return shapes | {f"{name}.{norm}_layernorm.weight": (width,) for norm in ("input", "post_attention")}


def transformer(name, layers, width, inner, heads, kv_heads, size, more=None):
    shapes = {f"{name}.norm.weight": (width,)}
    for layer in (f"{name}.layers.{index}" for index in range(layers)):
        shapes |= attention(layer, width, heads, kv_heads, size)
        shapes |= {f"{layer}.mlp.{part}_proj.weight": (inner, width) for part in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj.weight"] = (width, inner)
        shapes |= {f"{layer}.{part}": shape for part, shape in (more or {}).items()}
    return shapes


def meta_llama_layers(name, layers, width, inner, heads, kv_heads, size, fused=False, more=None):
    """Return the shapes of the layers alone, under the names of Meta's first Llama."""
    sizes = {"qkv": heads + 2 * kv_heads} if fused else {"q": heads, "k": kv_heads, "v": kv_heads}
    layer = {f"attention.w{part}.weight": (n * size, width) for part, n in sizes.items()}
    layer |= {"attention.wo.weight": (width, heads * size), "feed_forward.w2.weight": (width, inner)}
    layer |= {f"feed_forward.w{n}.weight": (inner, width) for n in (1, 3)}
    layer |= {f"{part}_norm.weight": (width,) for part in ("attention", "ffn")} | (more or {})
    return {f"{name}layers.{n}.{part}": shape for n in range(layers) for part, shape in layer.items()}


def qwen(name, config):
    """Qwen3's layers have QK norms, and Qwen2's have biases."""
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    more = {f"self_attn.{part}_norm.weight": (size,) for part in "qk"}
    if config["model_type"] == "qwen2":
        heads = {"q": config["num_attention_heads"]} | dict.fromkeys("kv", config["num_key_value_heads"])
        more = {f"self_attn.{part}_proj.bias": (n * size,) for part, n in heads.items()}
    shapes = transformer(name, *sizes_of(config | {"head_dim": size}), more)
    return shapes | {f"{name}.embed_tokens.weight": (config["vocab_size"], config["hidden_size"])}


def backbone(kind, size, *real, vocabulary=151_936, **more):
    """Return a config. `size` is `real`, `tiny`, or `cut`, which has four layers of the real widths."""
    tiny = (2, 48, 96, 4, 2, 16 if kind != "qwen2" else 12)
    layers, *widths = tiny if size == "tiny" else real
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    return dict(zip(keys, widths, strict=True)) | {
        "model_type": kind,
        "num_hidden_layers": 4 if size == "cut" else layers,
        "vocab_size": vocabulary if size == "real" else 640,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        **more,
    }


def normed(name, *shape, bias=None):
    """Return the shapes of a convolution under weight normalisation."""
    parts = f"{name}.parametrizations.weight.original"
    return {f"{parts}0": (shape[0], 1, 1), f"{parts}1": shape} | ({f"{name}.bias": (bias,)} if bias else {})


def scale(weights, **factors):
    """Scale some tensors. Each keyword's value is a pattern of their names, and a factor."""
    for pattern, factor in factors.values():
        names = list(filter(re.compile(pattern).search, weights))
        assert names, pattern
        for name in names:
            weights[name] *= factor
    return weights


def save_tokenizer(folder, tags, word=""):
    """Save a byte-level tokenizer whose few merges show where a prompt was split. Returns the tags' ids."""
    merges = [("Ċ", "Ċ"), (":", "Ċ"), (".", "Ċ"), (">", "Ċ"), ("o", "o"), ("Ġ", "d"), ("Ġ", "Ġ")]
    merges += [(word[:n], word[n]) for n in range(1, len(word))]  # This shortens a prompt that repeats it.
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(tags))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return {tag: tokenizer.token_to_id(tag) for tag in tags}


def train_tokenizer(texts, size):
    """Return a byte-level tokenizer of at most `size` tokens, in which `texts` are short."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def sizes_of(config):
    """Return a config's sizes in the order that `transformer` takes them."""
    keys = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
    )
    return [config[key] for key in (*keys, "head_dim")]


def drawn(name, shape):
    """Draw a tensor, seeded by its name. Each layer keeps its input's scale, so that every one matters."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if (
        name.endswith(_NEAR_ONE)
        or _BATCH_NORMS.fullmatch(name)
        or (name.endswith("alpha") and len(shape) == 3)
    ):
        return (1 + 0.1 * values).abs()
    if name.endswith((".scale", "_scale", "gamma")):
        return 0.5 + 0.1 * values
    if len(shape) == 1 or name.endswith("bias_embed.weight"):
        return 0.1 * values
    return values if any(table in name for table in _TABLES) else values.div_(math.prod(shape[1:]) ** 0.5)


def tensors(shapes, dtype):
    """Draw the tensors, rounded to bfloat16, since the last bits of random numbers differ between CPUs."""
    return {name: drawn(name, shape).bfloat16().to(dtype) for name, shape in shapes.items()}


def save(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def save_profiles(folder, model_type, **voices):
    """Write a `custom_voice_dir`. Each voice is its manifest entry, with its tensors among the keys."""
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
    """Return `Weights` on the meta device, for a file with tensors of these names and shapes."""
    readers = {name: partial(torch.empty, shape, device="meta") for name, shape in shapes.items()}
    monkeypatch.setattr("omnibus_services.engine.loading.weights._readers", lambda _: readers)
    return Weights(Path("model.safetensors"), Placement(torch.device("meta"), torch.bfloat16, graphs=False))


def billions(shapes):
    return round(sum(map(math.prod, shapes.values())) / 1e9, 2)


def hollow_out_checkpoints(monkeypatch):
    """Make checkpoints hold only names and shapes. Returns the tensors of each file that is read."""
    read = {}

    def readers(path):
        saved = torch.load(io.BytesIO(path.read_bytes()))
        read[path] = flatten(saved.get("state_dict", saved))
        return {name: tensor.clone for name, tensor in read[path].items()}

    def zeros_under(weights, prefix):
        """A library's own loader copies a state dict's values."""
        return {name: torch.zeros(tensor.shape) for name, tensor in under(weights, prefix).items()}

    under = Weights.under
    monkeypatch.setattr(Weights, "under", zeros_under)
    monkeypatch.setitem(globals(), "drawn", lambda _, shape: torch.empty(shape, device="meta"))
    monkeypatch.setitem(globals(), "save_file", lambda weights, path, *_: torch.save(weights, path))
    monkeypatch.setattr("omnibus_services.engine.loading.weights._readers", readers)
    return read
