"""Implements the adapter of Ming-TTS's mixture of experts, which has another backbone and other tags."""

import json
from pathlib import Path

from omnibus.errors import SetupError
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.ming.base_adapter import MingAdapter
from omnibus_services.tts.ming.moe.files import Options, fetch

_KEY_RENAMES = {
    r"\.word_embeddings\.": ".embed_tokens.",
    r"\.attention\.query_key_value\.": ".self_attn.qkv_proj.",
    r"\.attention\.dense\.": ".self_attn.o_proj.",
    # Every position goes through the text's router, even a patch of audio.
    r"^(.*\.mlp\.(image|audio)_gate\.)": r"unused.\1",
}
# The reference implementation has these defaults for keys that a config omits.
_DEFAULTS = {"rms_norm_eps": 1e-5, "num_experts_per_tok": 2, "norm_topk_prob": True}


class MingMoE(MingAdapter):
    user_turn = ("<role>HUMAN</role>", "<role>ASSISTANT</role>")
    speaker_tags = ("<spk>", "</spk>")

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        config, weights = json.loads((folder / "config.json").read_bytes()), Weights(folder, placement)
        config["llm_config"] = backbone = _DEFAULTS | config["llm_config"]
        # Without images, the three axes of its RoPE have the same positions, which makes it plain RoPE.
        if (scaling := backbone.pop("rope_scaling", None)) and scaling["type"] != "3D":
            raise SetupError(f"The rope_scaling {scaling['type']!r} is not served, only 3D.")
        weights.rename(_KEY_RENAMES)
        weights.skip("unused.")
        super().__init__(name, folder, config, weights, weights.part("audio.", placement.as_fp32), options)


def load(spec: ModelSpec) -> MingMoE:
    return load_frame_adapter(MingMoE, spec, fetch(spec), Options)
