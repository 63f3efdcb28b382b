"""What the tests of every family need to know of MOSS-TTS-Realtime."""

from tests.families.moss_realtime import checkpoint
from tests.support.traits import COLD, WHOLE, Codec, Head, Traits, clip

KINDS = (
    Traits(
        name="MOSS Realtime",
        family="moss-realtime",
        build=checkpoint.checkpoint,
        sample_rate=24_000,
        head=Head.DEPTH_TRANSFORMER,
        codec=Codec.CAUSAL,
        frame_rate=12.5,
        step_width=6,
        reference_rate=24_000,
        needs_reference=True,
        reads_transcript=False,
        reads_instructions=False,
        codes_profile_type="moss_tts",
        library="moss_realtime.library",
        http_case="MOSS Realtime, a short text",
        billions=4.1,
        repositories=("OpenMOSS-Team/MOSS-TTS-Realtime",),
        published_apart=(("audio_tokenizer", "OpenMOSS-Team/MOSS-Audio-Tokenizer", ""),),
    ),
)
# This has whole frames. The makers' code ends any other clip with a frame of codes that it has masked out.
_CLIP = clip(24_000, 1.28)
CASES = {
    "MOSS Realtime, a short text": ("MOSS Realtime", COLD | _CLIP | {"input": "Ja."}),
    # Its text outlasts the prompt, and its speech outlasts the repetition penalty's window.
    "MOSS Realtime, to its end": (
        "MOSS Realtime",
        COLD | WHOLE | _CLIP | {"input": "What a fine day it is."},
    ),
}
BROKEN = {
    "MOSS Realtime, a short text": [
        "language_model.layers.0.self_attn.v_proj.weight",
        "local_transformer.model.embed_tokens.4.weight",
        "encoder.3.transformer.layers.0.mlp.up_proj.weight",
        "decoder.2.transformer.layers.0.self_attn.o_proj.weight",
    ],
}
