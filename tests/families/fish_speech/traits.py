"""What the tests of every family need to know of Fish Speech."""

from tests.families.fish_speech import checkpoint
from tests.support.traits import COLD, WHOLE, Codec, Head, Published, Traits, clip

KINDS = (
    Traits(
        name="Fish Speech",
        family="fish-speech",
        build=checkpoint.checkpoint,
        sample_rate=44_100,
        head=Head.DEPTH_TRANSFORMER,
        codec=Codec.CAUSAL,
        frame_rate=44_100 / 2048,
        step_width=10,
        reference_rate=44_100,
        any_language=True,
        codes_profile_type="fish_speech",
        tagged_text="<|speaker:1|> <|phoneme_start|>EY1 T<|phoneme_end|>",
        lasting_tags=("<|speaker:0|>", "<|speaker:1|>", "<|speaker:0|>"),
        library="fish_speech.library",
        http_case="Fish, a clone",
        billions=5.0,
        repositories=("fishaudio/s2-pro",),
    ),
)
CASES = {
    "Fish, to its end": ("Fish Speech", COLD | WHOLE),
    "Fish, a clone": ("Fish Speech", COLD | clip(44_100, 6.3)),
}
BROKEN = {
    "Fish, to its end": [
        "text_model.model.layers.0.self_attn.qkv_proj.weight",
        "audio_decoder.layers.1.mlp.up_proj.weight",
        "quantizer.upsample.1.1.pwconv1.weight",
    ],
    "Fish, a clone": ["quantizer.downsample.0.0.conv.weight"],
}
PUBLISHED = {
    "Fish Speech": Published(
        {"config.json": "published/fish-speech/config.json"},
        {"model.safetensors": ("lm", "BF16"), "codec.pth": ("codec", None)},
    ),
}
