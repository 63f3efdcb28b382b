"""What the tests of every family need to know of Audex."""

from dataclasses import replace

from tests.families.audex import checkpoint
from tests.support.traits import COLD, WHOLE, Codec, Head, Traits

_SPEECH = Traits(
    name="Audex",
    family="audex",
    build=checkpoint.speech_checkpoint,
    sample_rate=16_000,
    head=Head.SINGLE_TOKEN,
    codec=Codec.LOOKAHEAD,
    frame_rate=50,
    step_width=1,
    batch_frames=(16,) * 8,
    voices=("default", "default"),
    library="audex.library",
    http_case="Audex, guided",
    billions=2.9,
    subfolders=(checkpoint.LM, checkpoint.FULL, checkpoint.DECODER),
    repositories=("nvidia/Nemotron-Labs-Audex-2B",),
)
KINDS = (
    _SPEECH,
    replace(
        _SPEECH,
        name="Audex TTA",
        family="audex-tta",
        build=checkpoint.sound_checkpoint,
        http_case="Audex TTA, a caption as it is written",
        step_rows=2,
        billions=2.4,
        subfolders=(checkpoint.LM, checkpoint.FULL, "xcodec"),
        repositories=(),  # Whisper hears no words in a sound.
    ),
)
CASES = {
    "Audex, to its end": ("Audex", COLD | WHOLE),
    "Audex, guided": (
        "Audex",
        COLD
        | {
            "input": " 2 doors, and a good day to all of you",
            "extra_params": {"temperature": 0, "cfg_scale": 6},
        },
    ),
    "Audex TTA, to its end": (
        "Audex TTA",
        COLD | WHOLE | {"extra_params": {"temperature": 0, "cfg_scale": 1}},
    ),
    "Audex TTA, a caption as it is written": (
        "Audex TTA",
        COLD | {"input": "2 dogs  bark.\n\n**Rain** falls", "language": "en", "max_new_tokens": 6},
    ),
}
BROKEN = {
    "Audex, guided": [
        "model.layers.1.mlp.up_proj.weight",
        "lookahead_conv.weight",
        "backbone.layers.1.self_attn.qkv_proj.weight",
    ],
    "Audex TTA, a caption as it is written": [
        "model.layers.0.self_attn.k_proj.weight",
        "quantizer.quantizers.3.codebook.embed",
        "acoustic_decoder.block.1.conv_t1.weight",
    ],
}
