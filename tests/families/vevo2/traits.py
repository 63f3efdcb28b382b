"""What the tests of every family need to know of Vevo2."""

from omnibus_services.tts.vevo2.files import FLOW, LM, VOCODER
from tests.families.vevo2 import checkpoint
from tests.support.traits import COLD, WHOLE, Codec, Head, Published, Traits, clip

KINDS = (
    Traits(
        name="Vevo2",
        family="vevo2",
        build=checkpoint.checkpoint,
        sample_rate=24_000,
        head=Head.SINGLE_TOKEN,
        codec=Codec.SENTENCE,
        frame_rate=12.5,
        step_width=1,
        batch_frames=tuple(range(12, 4, -1)),  # Its streams share a flow call when they end together.
        reference_rate=24_000,
        needs_reference=True,
        library="vevo2.library",
        http_case="Vevo2, timbre alone",
        billions=1.5,  # This counts Whisper's encoder.
        repositories=("RMSnow/Vevo2",),
        published_apart=(("whisper-medium", "openai/whisper-medium", ""),),
        subfolders=(LM, FLOW, VOCODER),
        cached_file="vocoder/model.safetensors",
    ),
)
# These have hiss, since an empty mel band holds only the FFT's rounding, which differs between CPUs.
_CLONE = COLD | clip(24_000, hiss=0.05) | {"seed": 5}
CASES = {
    "Vevo2, a clone": ("Vevo2", _CLONE | {"max_new_tokens": 6}),
    "Vevo2, to its end": ("Vevo2", _CLONE | WHOLE | {"input": "Good day to you, and to all the others"}),
    "Vevo2, timbre alone": ("Vevo2", _CLONE | clip(24_000, 1.61, hiss=0.05) | {"x_vector_only_mode": True}),
}
BROKEN = {
    "Vevo2, a clone": [
        "model.layers.0.self_attn.v_proj.weight",
        "model.encoder.layers.0.fc1.weight",
        "chromagram_input_layer.weight",
        "diff_estimator.layers.0.k_proj.weight",
        "backbone.convnext.1.dwconv.weight",
    ],
}
PUBLISHED = {"Vevo2": Published({"vocoder/config.json": "published/vevo2/vevo1.5-vocoder.json"})}
