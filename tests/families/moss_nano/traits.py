"""What the tests of every family need to know of MOSS-TTS-Nano."""

from tests.families.moss_nano import checkpoint
from tests.support.traits import COLD, WHOLE, Codec, Head, Traits, clip

KINDS = (
    Traits(
        name="MOSS Nano",
        family="moss-nano",
        build=checkpoint.checkpoint,
        sample_rate=48_000,
        head=Head.DEPTH_TRANSFORMER,
        codec=Codec.CAUSAL,
        frame_rate=12.5,
        step_width=4,
        reference_rate=48_000,
        needs_reference=True,
        reads_transcript=False,
        reads_instructions=False,
        codes_profile_type="moss_tts_nano",
        library="moss_nano.library",
        http_case="MOSS Nano, punctuation",
        billions=0.2,
        repositories=("OpenMOSS-Team/MOSS-TTS-Nano-100M",),
        published_apart=(("audio_tokenizer", "OpenMOSS-Team/MOSS-Audio-Tokenizer-Nano", ""),),
        subfolders=("audio_tokenizer",),
    ),
)
CASES = {
    # In English, the arrow would be read as a word before the makers' rules saw it.
    "MOSS Nano, punctuation": (
        "MOSS Nano",
        COLD | clip(48_000) | {"input": "[So] a_b -> c!! Good", "language": "ja"},
    ),
    "MOSS Nano, to its end": ("MOSS Nano", COLD | WHOLE | clip(48_000) | {"input": "Not now, thank you"}),
}
BROKEN = {
    "MOSS Nano, punctuation": [
        "transformer.layers.0.self_attn.qkv_proj.weight",
        "local_transformer.layers.0.mlp.up_proj.weight",
        "encoder.7.transformer.layers.0.mlp.up_proj.weight",
        "decoder.1.transformer.layers.0.self_attn.o_proj.weight",
    ],
}
