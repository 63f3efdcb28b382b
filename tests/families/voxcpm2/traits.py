"""What the tests of every family need to know of VoxCPM2."""

from tests.families.voxcpm2 import checkpoint
from tests.support.reference_audio import make_reference_audio
from tests.support.traits import SEEDED, Codec, Head, Published, Traits

_SAMPLED = SEEDED | {"ref_audio": make_reference_audio(16_000, 2.9)}

KINDS = (
    Traits(
        name="VoxCPM2",
        family="voxcpm2",
        build=checkpoint.checkpoint,
        sample_rate=48_000,
        head=Head.FLOW,
        codec=Codec.CAUSAL,
        frame_rate=6.25,
        step_width=32,
        codec_context_frames=3,
        reference_rate=16_000,
        designs_voice=True,
        library="voxcpm2.library",
        http_case="a continuation",
        repositories=("openbmb/VoxCPM2",),
    ),
)
CASES = {
    "plain": ("VoxCPM2", SEEDED),
    "Chinese": ("VoxCPM2", SEEDED | {"input": "你好，世界。", "seed": 6}),
    "a description": (
        "VoxCPM2",
        SEEDED | {"instructions": "An old man", "extra_params": {"cfg_value": 1.5}},
    ),
    "a reference": ("VoxCPM2", _SAMPLED),
    "a continuation": ("VoxCPM2", _SAMPLED | {"ref_text": "Ah."}),
    "both": ("VoxCPM2", _SAMPLED | {"ref_text": "Ah.", "extra_params": {"mode": "ref_continuation"}}),
}
BROKEN = {
    "plain": [
        "residual_lm.layers.0.mlp.up_proj.weight",
        "feat_decoder.estimator.delta_time_mlp.linear_1.bias",
        "decoder.model.4.block.0.alpha",
    ],
    "a reference": ["encoder.fc_mu.weight_v"],
}
PUBLISHED = {
    "VoxCPM2": Published(
        {"config.json": "published/voxcpm2/config.json"},
        {"model.safetensors": ("network", "BF16"), "audiovae.pth": ("vae", "F32")},
    ),
}
