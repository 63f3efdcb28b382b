"""What the tests of every family need to know of the Ming speech models."""

from dataclasses import replace

import numpy as np

from tests.families.ming_tts import checkpoint
from tests.support.reference_audio import make_reference_audio
from tests.support.traits import DRAWN, SEEDED, WHOLE, Codec, Head, Published, Traits, clip

DENSE = Traits(
    name="Ming TTS",
    family="ming-tts",
    build=checkpoint.checkpoint,
    sample_rate=44_100,
    head=Head.FLOW,
    codec=Codec.LOOKAHEAD,
    frame_rate=12.5,
    step_width=32,
    first_chunk_frames=3,  # This is a patch of four, less the codec's lookahead.
    batch_frames=tuple(range(14, 46, 4)),
    reference_rate=44_100,
    designs_voice=True,
    library="ming_tts.library",
    http_case="Ming, a clone",
    billions=1.5,
    repositories=("inclusionAI/Ming-omni-tts-0.5B",),
)
KINDS = (
    DENSE,
    replace(
        DENSE,
        name="Ming flash",
        family="ming-flash",
        build=checkpoint.flash_checkpoint,
        library="ming_tts.library_flash",
        http_case="Ming flash, a built-in voice",
        repositories=("inclusionAI/Ming-flash-omni-2.0",),
        subfolders=("talker", "talker/llm", "talker/vae"),
        cached_file="talker/config.json",
    ),
    replace(
        DENSE,
        name="Ming MoE",
        family="ming-moe",
        build=checkpoint.moe_checkpoint,
        http_case="Ming MoE, a clone",
        billions=17.8,
        repositories=("inclusionAI/Ming-omni-tts-16.8B-A3B",),
    ),
)
CASES = {
    "Ming, to its end": ("Ming TTS", SEEDED | WHOLE),
    "Ming, instructions": (
        "Ming TTS",
        DRAWN | {"instructions": "An old man.", "extra_params": {"cfg": 1.5}},
    ),
    "Ming, a background": (
        "Ming TTS",
        SEEDED | {"input": "I have 2 cats", "instructions": '{"语速": "快速", "BGM": {"SNR": 10.0}}'},
    ),
    "Ming, a vector": ("Ming TTS", DRAWN | {"speaker_embedding": np.sin(np.arange(192)).tolist()}),
    "Ming, a sample alone": ("Ming TTS", DRAWN | {"ref_audio": make_reference_audio(44_100)}),
    "Ming, a clone": ("Ming TTS", DRAWN | clip(44_100, 3.1)),
    "Ming flash, to its end": ("Ming flash", SEEDED | WHOLE | {"input": "I have 3 cats and 12 dogs."}),
    "Ming flash, a built-in voice": ("Ming flash", SEEDED | {"voice": "DB30", "instructions": "Softly."}),
    "Ming flash, a sample alone": ("Ming flash", SEEDED | {"ref_audio": make_reference_audio(44_100)}),
    "Ming MoE, to its end": ("Ming MoE", SEEDED | WHOLE),
    "Ming MoE, a clone": ("Ming MoE", SEEDED | clip(44_100) | {"instructions": "Softly."}),
}
BROKEN = {
    "Ming, to its end": [
        "linear_proj_audio.word_embedder.weight",
        "flowloss.cfm.model.t_embedder.time_mlp.2.weight",
        "decoder.decoder.layers.1.self_attn.q_proj.weight",
    ],
    "Ming, a vector": ["spk_head.weight"],
    "Ming, a clone": ["encoder.cls_embed"],
    "Ming flash, a built-in voice": [
        "model.model.layers.1.mlp.up_proj.weight",
        "flowloss.cfm.model.x_embedder.weight",
        "encoder.fc3.weight",
        "decoder.fc1.weight",
    ],
    "Ming MoE, a clone": [
        "model.model.layers.0.self_attn.qkv_proj.weight",
        "model.model.layers.1.mlp.gate.weight",
        "model.model.layers.0.mlp.experts.3.up_proj.weight",
        "model.model.layers.1.mlp.shared_experts.down_proj.weight",
    ],
}
PUBLISHED = {
    "Ming flash": Published(
        {
            "config.json": "published/ming-flash/root.config.json",
            "talker/config.json": "published/ming-flash/talker.config.json",
            "talker/vae/config.json": "published/ming-flash/talker.vae.config.json",
        }
    ),
}
