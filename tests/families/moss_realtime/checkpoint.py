"""A MOSS-TTS-Realtime checkpoint with random weights, and MOSS-TTS's first codec."""

import torch

from tests.families.moss_tts.checkpoint import codec_config, save_codec
from tests.support.checkpoints.layouts import backbone, qwen, save, save_tokenizer, scale, tensors

_PAD, _END = 1024, 1026
# With a token for each byte, the system prompt would fill a small context.
_ONE_TOKEN = (
    "You possess natural language understanding, emotional modeling, and multi-style speech generation "
    "capabilities, allowing you to generate the corresponding speech based on the text given in the assistant"
).replace(" ", "Ġ")


def config_of(size):
    lm = backbone("qwen3", size, 28, 2048, 6144, 16, 8, 128, max_position_embeddings=2048)
    local = {key: lm[key] for key in lm if key.endswith(("_size", "_heads", "_dim")) and key != "vocab_size"}
    return {
        "model_type": "moss_tts_realtime",
        "language_config": lm,
        "local_config": local | {"num_hidden_layers": 1 if size == "tiny" else 4},
        "rvq": 6 if size == "tiny" else 16,
        "audio_pad_token": _PAD,
        "audio_vocab_size": _END + 1,
    }


def shapes_of(config):
    lm, count = config["language_config"], config["rvq"]
    local = qwen("local_transformer.model", lm | config["local_config"])
    text_table = local.pop("local_transformer.model.embed_tokens.weight")
    names = [f"embed_tokens.{n + 1}" for n in range(count)]
    names += [f"local_transformer.model.embed_tokens.{n}" for n in range(count - 1)]
    names += [f"local_transformer.local_lm_heads.{n}" for n in range(count)]
    tables = {f"{name}.weight": (_END + 1, lm["hidden_size"]) for name in names}
    return qwen("language_model", lm) | local | tables | {"embed_tokens.0.weight": text_table}


def checkpoint(folder, size="tiny", ends=True):
    config, codec = config_of(size), codec_config("delay", size)
    weights = scale(tensors(shapes_of(config), torch.bfloat16), so_that_the_prompt_counts=("o_proj", 2))
    # Every hidden state gets a large common component, which steers the choice to stop.
    weights["embed_tokens.0.weight"][:, 0] += 8
    for n in range(config["rvq"]):
        # A trained model draws no special code but the end, and the makers' code counts on that.
        weights[f"local_transformer.local_lm_heads.{n}.weight"][_PAD : _END if ends and not n else None] = 0
    weights["local_transformer.local_lm_heads.0.weight"][_END, 0] += 1.25 * ends
    save(folder, config, weights)
    if size == "cut":
        codec["encoder_kwargs"] = [
            stage | {"num_layers": 1} if "num_layers" in stage else stage for stage in codec["encoder_kwargs"]
        ]
    save_codec(folder, codec)
    save_tokenizer(
        folder, [f"<|{tag}|>" for tag in ("im_start", "im_end", "audio_pad", "text_pad")], _ONE_TOKEN
    )
    return folder
