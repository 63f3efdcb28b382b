"""IndexTTS checkpoints with random weights. The others' networks lie where the makers keep them."""

import base64
import io
import json
from functools import cache

import sentencepiece
import torch
import yaml
from tokenizers import Tokenizer

from tests.support.checkpoints import campplus, layouts, vocos
from tests.support.checkpoints.conformer import conformer_shapes, layer_norm_shapes
from tests.support.checkpoints.layouts import backbone, linear, qwen, save, save_tokenizer, scale, tensors

EMOTION_COUNTS = [3, 17, 2, 8, 4, 5, 10, 24]
TINY_CAMPPLUS = campplus.TINY | {"depths": (1, 2, 1)}
# Each of these is one token of the small Qwen, which can write no others. So its reply has scores.
_SCORES = [f'"{word}": 0.{n}5, ' for word in ("高兴", "愤怒", "悲伤", "恐惧", "自然") for n in range(4)]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


def config_of(version, size):
    """At the size `cut`, what only encodes a recording is as small as at the size `tiny`."""
    tiny, real = size == "tiny", size == "real"
    codes = 62 if tiny else 8192

    def encoder(blocks, inner, heads):
        sizes = (512, inner, heads, blocks) if real else (8, 16, 2, 1)
        keys = ("output_size", "linear_units", "attention_heads", "num_blocks")
        return dict(zip(keys, sizes, strict=True)) | {"input_layer": "conv2d2", "perceiver_mult": 2}

    gpt = {"model_dim": 32 if tiny else 1280, "heads": 2 if tiny else 20}
    gpt |= {"layers": {"tiny": 2, "cut": 4, "real": 24}[size], "max_mel_tokens": 1815, "max_text_tokens": 600}
    gpt |= {"number_text_tokens": {2: 12_000, 2.5: 60_509}[version] if real else 400}
    gpt |= {"number_mel_codes": codes + 2, "start_mel_token": codes, "stop_mel_token": codes + 1}
    gpt |= {"condition_type": "conformer_perceiver", "condition_module": encoder(6, 2048, 8)}
    gpt |= {"emo_condition_module": encoder(4, 1024, 4)}
    features, width = (16, 16) if tiny else (1024, 512)
    codec = {"codebook_size": codes, "hidden_size": features, "codebook_dim": 8}
    keys = ("vocos_dim", "vocos_intermediate_dim", "vocos_num_layers")
    codec |= dict(zip(keys, (8, 16, 1) if tiny else (384, 2048, 12), strict=True))
    regulator = {"channels": width, "in_channels": features, "sampling_ratios": [1] * 4}
    regulator |= {"is_discrete": False, "content_codebook_size": 4 if tiny else 2048}
    dit = {"hidden_dim": width, "content_dim": width, "num_heads": 2 if tiny else 8, "in_channels": 80}
    dit |= {"depth": 3 if tiny else 13, "content_codebook_size": 4 if tiny else 1024, "is_causal": False}
    dit |= {"final_layer_type": "wavenet", "content_type": "discrete", "class_dropout_prob": 0.1}
    dit |= dict.fromkeys(("style_condition", "long_skip_connection", "uvit_skip_connection"), True)
    wavenet = {"hidden_dim": width, "num_layers": 2 if tiny else 8, "kernel_size": 5, "dilation_rate": 1}
    wavenet |= {"p_dropout": 0.2, "style_condition": True}
    spectrum = {"n_fft": 1024, "win_length": 1024, "hop_length": 256, "n_mels": 80}
    s2mel = {"preprocess_params": {"sr": 22_050, "spect_params": spectrum}, "style_encoder": {"dim": 192}}
    s2mel |= {"dit_type": "DiT", "reg_loss_type": "l1", "length_regulator": regulator}
    return {
        "dataset": {"bpe_model": "bpe.model"},
        "gpt": gpt,
        "semantic_codec": codec,
        "s2mel": s2mel | {"DiT": dit, "wavenet": wavenet},
        "gpt_checkpoint": "gpt.pth",
        "w2v_stat": "wav2vec2bert_stats.pt",
        "s2mel_checkpoint": "s2mel.pth",
        "emo_matrix": "feat2.pt",
        "spk_matrix": "feat1.pt",
        "emo_num": EMOTION_COUNTS,
        "qwen_emo_path": "qwen0.6bemo4-merge/",
        "version": version,
    }


def _under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def _normed(name, outputs, *rest, bias=None):
    gains = (outputs, *[1] * len(rest))
    return {
        f"{name}.weight_g": gains,
        f"{name}.weight_v": (outputs, *rest),
        f"{name}.bias": (bias or outputs,),
    }


def _summariser(prefix, config, features, width, latents):
    size, heads = config["output_size"], config["attention_heads"]
    conformer = conformer_shapes("encoders", config["num_blocks"], size, config["linear_units"], heads, 15)
    conformer |= linear("embed.conv.0", size, 1, 3, 3) | linear(
        "embed.out.0", size, size * (features // 2 - 1)
    )
    conformer |= layer_norm_shapes("after_norm", size) | {"embed.pos_enc.pe": (1, 5000, size)}
    perceiver = linear("proj_context", width, size) | {"latents": (latents, width), "norm.gamma": (width,)}
    for layer in ("layers.0", "layers.1"):
        perceiver |= {
            f"{layer}.0.to_{part}.weight": (n * 64 * heads, width) for n, part in ((1, "q"), (2, "kv"))
        }
        perceiver |= {f"{layer}.0.to_out.weight": (width, 64 * heads)}
        perceiver |= linear(f"{layer}.1.0", 4 * width // 3 * 2, width) | linear(
            f"{layer}.1.2", width, 4 * width // 3
        )
    return _under(f"{prefix}conditioning_encoder.", conformer) | _under(
        f"{prefix}perceiver_encoder.", perceiver
    )


def gpt_shapes(config):
    gpt, features = config["gpt"], config["semantic_codec"]["hidden_size"]
    width, words, codes = gpt["model_dim"], gpt["number_text_tokens"] + 1, gpt["number_mel_codes"]
    shapes = layer_norm_shapes("gpt.ln_f", width) | layer_norm_shapes("final_norm", width)
    products = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in (f"gpt.h.{n}" for n in range(gpt["layers"])):
        shapes |= layer_norm_shapes(f"{layer}.ln_1", width) | layer_norm_shapes(f"{layer}.ln_2", width)
        for name, (inputs, outputs) in products.items():
            shapes[f"{layer}.{name}.weight"] = (inputs * width, outputs * width)
            shapes[f"{layer}.{name}.bias"] = (outputs * width,)
    tables = {"text_embedding": words, "mel_embedding": codes}
    tables |= {"text_pos_embedding.emb": 602, "mel_pos_embedding.emb": 1818}
    if config["version"] == 2:
        tables["speed_emb"] = 2
        shapes |= _summariser("", gpt["condition_module"], features, width, 32)
    else:
        tables["lang_embedding"] = 107
        shapes |= linear("spk_emb_proj", width, 192)
    shapes |= _summariser("emo_", gpt["emo_condition_module"], features, features, 1)
    shapes |= linear("emovec_layer", width, features) | linear("emo_layer", width, width)
    shapes |= linear("text_head", words, width) | linear("mel_head", codes, width)
    return shapes | {f"{name}.weight": (rows, width) for name, rows in tables.items()}


def s2mel_shapes(config):
    dit, regulator = config["s2mel"]["DiT"], config["s2mel"]["length_regulator"]
    width, depth, features = (
        dit["hidden_dim"],
        config["s2mel"]["wavenet"]["num_layers"],
        regulator["in_channels"],
    )
    inner = -(-(8 * width // 3) // 256) * 256

    def norm(name):
        return linear(f"{name}.project_layer", 2 * width, width) | {f"{name}.norm.weight": (width,)}

    block = norm("attention_norm") | norm("ffn_norm") | linear("skip_in_linear", width, 2 * width)
    block |= {"attention.wqkv.weight": (3 * width, width), "attention.wo.weight": (width, width)}
    block |= {f"feed_forward.w{n}.weight": (width, inner) if n == 2 else (inner, width) for n in (1, 2, 3)}
    flow = norm("transformer.norm") | {"input_pos": (16_384,), "content_mask_embedder.weight": (1, width)}
    for n in range(dit["depth"]):
        flow |= _under(f"transformer.layers.{n}.", block)
    for name in ("t_embedder", "t_embedder2"):
        flow |= (
            linear(f"{name}.mlp.0", width, 256)
            | linear(f"{name}.mlp.2", width, width)
            | {f"{name}.freqs": (128,)}
        )
    for name, more in {"cond_projection": 0, "conv1": 0, "res_projection": 0, "skip_linear": 80}.items():
        flow |= linear(name, width, width + more)
    flow |= linear("cond_x_merge_linear", width, width + 352) | linear("conv2", 80, width, 1)
    flow |= _normed("x_embedder", width, 80) | {"cond_embedder.weight": (dit["content_codebook_size"], width)}
    flow |= _normed("final_layer.linear", width, width) | linear(
        "final_layer.adaLN_modulation.1", 2 * width, width
    )
    flow |= _normed("wavenet.cond_layer.conv.conv", 2 * width * depth, width, 1)
    for n in range(depth):
        flow |= _normed(f"wavenet.in_layers.{n}.conv.conv", 2 * width, width, 5)
        flow |= _normed(
            f"wavenet.res_skip_layers.{n}.conv.conv", width * (2 if n < depth - 1 else 1), width, 1
        )
    stretch = linear("content_in_proj", width, features) | linear("model.12", width, width, 1)
    stretch |= {"mask_token": (1, width), "embedding.weight": (regulator["content_codebook_size"], width)}
    for n in range(0, 12, 3):
        stretch |= linear(f"model.{n}", width, width, 3) | layer_norm_shapes(f"model.{n + 1}", width)
    parts = {"cfm": _under("estimator.", flow), "length_regulator": stretch}
    if config["version"] == 2:
        parts["gpt_layer"] = linear("0", 256, config["gpt"]["model_dim"]) | linear("1", 128, 256)
        parts["gpt_layer"] |= linear("2", features, 128)
    return parts


def codec_shapes(config):
    codes, features, _, *sizes = config["semantic_codec"].values()
    shapes = vocos.quantizer("quantizer", features, codes)
    for half in ("encoder", "decoder"):
        shapes |= vocos.projected_backbone(half, features, *sizes)
    if config["version"] != 2:
        shapes |= linear("down", features, features, 3) | linear("up", features, features, 3)
    return shapes


def _save_bigvgan(folder, tiny):
    rates, kernels = ([16, 16], [3]) if tiny else ([4, 4, 2, 2, 2, 2], [3, 7, 11])
    width, dilations = (16, [3]) if tiny else (1536, [1, 3, 5])
    config = {"resblock": "1", "activation": "snakebeta", "snake_logscale": True, "num_mels": 80}
    config |= {"upsample_rates": rates, "upsample_kernel_sizes": [2 * rate for rate in rates]}
    config |= {"resblock_kernel_sizes": kernels, "resblock_dilation_sizes": [dilations] * len(kernels)}
    config |= {"upsample_initial_channel": width, "use_tanh_at_final": False, "use_bias_at_final": False}

    def activation(name):
        filters = {f"{name}.{part}.filter": (1, 1, 12) for part in ("upsample", "downsample.lowpass")}
        return filters | {f"{name}.act.{part}": (width,) for part in ("alpha", "beta")}

    shapes = _normed("conv_pre", width, 80, 7)
    for stage, rate in enumerate(rates):
        shapes |= _normed(f"ups.{stage}.0", width, width // 2, 2 * rate, bias=width // 2)
        width //= 2
        for block, taps in enumerate(kernels, stage * len(kernels)):
            for n in range(2 * len(dilations)):
                shapes |= _normed(f"resblocks.{block}.convs{n % 2 + 1}.{n // 2}", width, width, taps)
                shapes |= activation(f"resblocks.{block}.activations.{n}")
    shapes |= activation("activation_post") | _normed("conv_post", 1, width, 7)
    del shapes["conv_post.bias"]
    weights = scale(tensors(shapes, torch.float32), tame=(r"convs2.*_g$", 1 / 2))
    for name in weights:
        if name.endswith("filter"):
            weights[name] = torch.hann_window(12)[None, None] / 6
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.save({"generator": weights}, folder / "bigvgan_generator.pt")


def _save_w2v_bert(folder, width, real, layers):
    inner, heads, layers = (4096, 16, 24) if real else (8, 1, layers)
    config = {"model_type": "wav2vec2-bert", "hidden_size": width, "intermediate_size": inner}
    config |= {"num_attention_heads": heads, "num_hidden_layers": layers}
    layer = {"self_attn.distance_embedding.weight": (73, width // heads)}
    for name in ("ffn1_", "ffn2_", "self_attn_", "final_", "conv_module.", "conv_module.depthwise_"):
        layer |= layer_norm_shapes(f"{name}layer_norm", width)
    for name in ("ffn1", "ffn2"):
        layer |= linear(f"{name}.intermediate_dense", inner, width) | linear(
            f"{name}.output_dense", width, inner
        )
    for part in ("q", "k", "v", "out"):
        layer |= linear(f"self_attn.linear_{part}", width, width)
    convolutions = {"pointwise_conv1": (2 * width, width, 1), "pointwise_conv2": (width, width, 1)}
    convolutions["depthwise_conv"] = (width, 1, 31)
    layer |= {f"conv_module.{name}.weight": shape for name, shape in convolutions.items()}
    shapes = layer_norm_shapes("feature_projection.layer_norm", 160) | {"masked_spec_embed": (width,)}
    shapes |= linear("feature_projection.projection", width, 160)
    for n in range(layers):
        shapes |= _under(f"encoder.layers.{n}.", layer)
    # Many random layers at full strength would amplify rounding errors, and forget the recording.
    weights = scale(tensors(shapes, torch.float32), tame=(r"(output_dense|linear_out|conv2)\.", 1 / 4))
    save(folder, config, weights)
    extractor = {"feature_extractor_type": "SeamlessM4TFeatureExtractor", "padding_value": 1}
    (folder / "preprocessor_config.json").write_text(json.dumps(extractor))


def _save_qwen(folder, real):
    config = backbone(
        "qwen3", "real" if real else "tiny", 28, 1024, 3072, 16, 8, 128, tie_word_embeddings=real
    )
    folder.mkdir()
    tags = save_tokenizer(folder, ["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(_SCORES)
    tokenizer.decoder = None
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end := tags["<|im_end|>"]]}))
    weights = tensors(qwen("model", config) | ({} if real else {"lm_head.weight": (640, 48)}), torch.bfloat16)
    if not real:
        factors = torch.zeros(640, 1)
        factors[[end, *map(tokenizer.token_to_id, _SCORES)]] = 1
        weights["lm_head.weight"] *= factors
        scale(weights, faint=("embed_tokens", 1 / 4))
    save(folder, config, weights)


@cache
def _sentencepiece_model():
    lines = ["ABCDEFGHIJKLMNOPQRSTUVWXYZ ,.!?'-… 你好一二 1234"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        character_coverage=1,
        bos_id=0,
        eos_id=1,
        unk_id=2,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _ranks():
    """As in the published file, `!` and `"` come first."""
    tokens = [bytes([(33 + n) % 256]) for n in range(256)] + [b"oo", b" d", b" g", b"! "]
    return "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))


def checkpoint(folder, version, size="tiny", ends=True):
    config, real, others = config_of(version, size), size == "real", folder / "hf_cache"
    others.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    width, features = config["gpt"]["model_dim"], config["semantic_codec"]["hidden_size"]

    # Without this, a code would depend on the one before it, and hardly on the prompt.
    gpt = scale(
        tensors(gpt_shapes(config), torch.float32),
        attentive=(r"attn\.c_(attn|proj)\.weight", 2),
        faint=(r"mel_(pos_)?embedding", 1 / 4),
    )
    for name in ("norm_mha", "norm_ff", "norm_conv"):
        for tensor in (tensor for key, tensor in gpt.items() if key.endswith(f"{name}.weight")):
            tensor += 1
    # The token that starts the codes is never drawn.
    gpt["mel_head.bias"][-2:] = torch.tensor([-1e3, 0.375 if ends else -1e3])
    torch.save(gpt, folder / "gpt.pth")

    s2mel = {part: tensors(shapes, torch.float32) for part, shapes in s2mel_shapes(config).items()}
    scale(s2mel["cfm"], heeds_the_reference=(r"(cond_projection|attention\.wo)\.weight", 4))
    s2mel["cfm"]["estimator.input_pos"] = torch.arange(16_384)
    for name in ("t_embedder", "t_embedder2"):
        s2mel["cfm"][f"estimator.{name}.freqs"] = torch.exp(-9.210340371976184 * torch.arange(128) / 128)
    for n in range(1, 12, 3):
        s2mel["length_regulator"][f"model.{n}.weight"] += 1
    torch.save({"net": s2mel, "epoch": 1}, folder / "s2mel.pth")

    codec = tensors(codec_shapes(config), torch.float32)
    if version == 2:
        layouts.save_file(codec, others / "semantic_codec_model.safetensors")
        (folder / "bpe.model").write_bytes(_sentencepiece_model())
    else:
        torch.save({"model": codec}, folder / "codec.pth")
        (folder / "multilingual_zh_ja_yue_char_del.tiktoken").write_text(_ranks())
    rows = sum(EMOTION_COUNTS)
    small = tensors({"feat1": (rows, 192), "feat2_embedding": (rows, width)}, torch.float32)
    for n, tensor in enumerate(small.values(), 1):
        torch.save(tensor, folder / f"feat{n}.pt")
    mean, variance = tensors({"mean": (features,), "running_var": (features,)}, torch.float32).values()
    torch.save({"mean": mean, "var": variance}, folder / "wav2vec2bert_stats.pt")
    speaker = tensors(campplus.shapes(**campplus.REAL if real else TINY_CAMPPLUS), torch.float32)
    torch.save(speaker, others / "campplus_cn_common.bin")
    # Many layers take long to load, so only one version has more than are read.
    _save_w2v_bert(others / "w2v-bert-2.0", features, real, layers=18 if version == 2 else 1)
    _save_bigvgan(others / "bigvgan", size == "tiny")
    _save_qwen(folder / "qwen0.6bemo4-merge", real)
    return folder
