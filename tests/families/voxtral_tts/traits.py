"""What the tests of every family need to know of Voxtral TTS."""

from tests.families.voxtral_tts import checkpoint
from tests.support.traits import DRAWN, SEEDED, WHOLE, Codec, Head, Published, Traits

KINDS = (
    Traits(
        name="Voxtral TTS",
        family="voxtral-tts",
        build=checkpoint.checkpoint,
        sample_rate=24_000,
        head=Head.FLOW,
        codec=Codec.CAUSAL,
        frame_rate=12.5,
        step_width=7,
        voices=("casual_female", "fr_male"),
        library="voxtral_tts.library",
        http_case="Voxtral, guided",
        billions=4.0,
        repositories=("mistralai/Voxtral-4B-TTS-2603",),
        cached_file="params.json",
    ),
)
CASES = {
    "Voxtral, to its end": ("Voxtral TTS", SEEDED | WHOLE | {"voice": "casual_female"}),
    "Voxtral, numbers and signs": (
        "Voxtral TTS",
        SEEDED | {"input": "3 cost $2.50 (or 1,200,000) - yes!! -- go", "voice": "casual_female"},
    ),
    "Voxtral, guided": ("Voxtral TTS", DRAWN | {"voice": "FR_male", "extra_params": {"cfg_alpha": 2}}),
}
BROKEN = {
    "Voxtral, guided": [
        "model.layers.0.self_attn.k_proj.weight",
        "acoustic_transformer.time_projection.weight",
        "decoder_blocks.3.layers.1.self_attn.v_proj.weight",
    ],
}
PUBLISHED = {
    "Voxtral TTS": Published({"params.json": "published/voxtral-tts/params.json"}),
}
