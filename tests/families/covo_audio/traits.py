"""What the tests of every family need to know of Covo-Audio."""

from tests.families.covo_audio import checkpoint
from tests.support.traits import SEEDED, WHOLE, Codec, Head, Published, Traits

KINDS = (
    Traits(
        name="Covo-Audio",
        family="covo-audio",
        build=checkpoint.checkpoint,
        sample_rate=24_000,
        head=Head.SINGLE_TOKEN,
        codec=Codec.SENTENCE,
        frame_rate=25,
        step_width=1,
        voices=("default", "ann"),
        library="covo_audio.library",
        http_case="Covo-Audio, two windows",
        billions=8.1,
        repositories=("tencent/Covo-Audio-Chat",),
        subfolders=("token2wav",),
    ),
)
CASES = {
    "Covo-Audio, to its end": ("Covo-Audio", SEEDED | WHOLE | {"input": "Hello. What is 2 and 2?"}),
    "Covo-Audio, two windows": ("Covo-Audio", SEEDED | {"voice": "ann", "max_new_tokens": 32}),
}
BROKEN = {
    "Covo-Audio, two windows": [
        "llm.model.layers.0.self_attn.v_proj.weight",
        "cond_proj.weight",
        "dit.layers.1.k_proj.weight",
        "resblocks.1.convs1.0.weight_v",
    ],
}
PUBLISHED = {"Covo-Audio": Published({"token2wav/config.json": "published/covo-audio/token2wav.config.json"})}
