"""What the tests of every family need to know of Higgs Audio."""

from dataclasses import replace

from tests.families.higgs import checkpoint
from tests.support.reference_audio import make_reference_audio
from tests.support.traits import COLD, WHOLE, Codec, Head, Published, Traits, clip

_HIGGS_V2 = Traits(
    name="Higgs v2",
    family="higgs-v2",
    build=checkpoint.v2_checkpoint,
    sample_rate=24_000,
    head=Head.DELAY_PATTERN,
    codec=Codec.LOOKAHEAD,
    frame_rate=25,
    step_width=8,
    batch_frames=(16,) * 8,
    reference_rate=24_000,
    codes_profile_type="higgs_audio_v2",
    library="higgs.library_v2",
    in_transformers=True,
    http_case="Higgs v2, a clone",
    billions=6.0,
    repositories=("bosonai/higgs-audio-v2-generation-3B-base",),
    published_apart=(("audio_tokenizer", "bosonai/higgs-audio-v2-tokenizer", ""),),
)

KINDS = (
    _HIGGS_V2,
    replace(
        _HIGGS_V2,
        name="Higgs v3",
        family="higgs-v3",
        build=checkpoint.v3_checkpoint,
        any_language=True,
        codes_profile_type="higgs_audio_v3",
        tagged_text="<|prosody:speed_very_slow|><|sfx:2_claps|>",
        lasting_tags=("<|emotion:awe|>", "<|emotion:anger|>", "<|emotion:fear|>"),
        passing_tag="<|sfx:sigh|>",
        library="higgs.library_v3",
        in_transformers=False,
        http_case="Higgs v3, a clone",
        billions=4.2,
        repositories=("bosonai/higgs-audio-v3-tts-4b",),
        published_apart=(),
    ),
)
CASES = {
    "Higgs v2, to its end": ("Higgs v2", COLD | WHOLE),
    "Higgs v2, signs and sounds": (
        "Higgs v2",
        COLD | {"input": "[laugh] 你好，“Al”（3°C）… [sing start] la"},
    ),
    "Higgs v2, a clone": ("Higgs v2", COLD | clip(24_000)),
    "Higgs v3, a tag": ("Higgs v3", COLD | {"input": "<|emotion:anger|>Good day.", "max_new_tokens": 12}),
    "Higgs v3, a clone": ("Higgs v3", COLD | clip(24_000)),
    "Higgs v3, a sample alone": ("Higgs v3", COLD | {"ref_audio": make_reference_audio(24_000, 1.71)}),
}
BROKEN = {
    "Higgs v2, to its end": [
        "model.layers.0.audio_mlp.up_proj.weight",
        "acoustic_decoder.block.2.res_unit3.conv1.weight",
    ],
    "Higgs v2, a clone": ["semantic_model.feature_projection.projection.weight"],
    "Higgs v3, a tag": ["body.layers.1.self_attn.o_proj.weight", "fc2.weight"],
    "Higgs v3, a sample alone": ["fc.weight"],
}
PUBLISHED = {
    "Higgs v2": Published(
        {
            "config.json": "published/higgs-v2/config.json",
            "audio_tokenizer/config.json": "published/higgs-v3/higgs_audio_v2_tokenizer_config.json",
        },
        {"model.safetensors": ("lm", "BF16"), "audio_tokenizer/model.safetensors": ("codec", "F32")},
    ),
    "Higgs v3": Published({"config.json": "published/higgs-v3/config.json"}),
}
