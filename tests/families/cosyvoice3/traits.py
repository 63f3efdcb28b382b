"""What the tests of every family need to know of CosyVoice3."""

from omnibus_services.runtime.jobs import run_inline_for_result
from omnibus_services.tts.flow_reference import FlowReference
from tests.families.cosyvoice3 import checkpoint
from tests.support.traits import COLD, WHOLE, Codec, Head, Published, Traits, clip


def generate_mels(codec):
    """A vocoder turns a small error in pitch into a large one in phase, so dtypes are compared on mels."""
    decoding = codec.begin(FlowReference())
    run_inline_for_result(decoding.extend_mels([[0.0], [1.0], [2.0]], 3))
    return decoding.mels


KINDS = (
    Traits(
        name="CosyVoice3",
        family="cosyvoice3",
        build=checkpoint.checkpoint,
        sample_rate=24_000,
        head=Head.SINGLE_TOKEN,
        codec=Codec.TOKEN2WAV,
        frame_rate=25,
        step_width=1,
        first_chunk_frames=15,  # This is the rest of a block after the reference, less the lookahead.
        batch_frames=tuple(range(12, 4, -1)),  # Its streams share a codec call when they end together.
        reference_rate=24_000,
        needs_reference=True,
        tagged_text="<strong>[EY1][T]</strong>",
        library="cosyvoice3.library",
        http_case="CosyVoice3, tags",
        codec_output=generate_mels,
        billions=1.0,
        repositories=("FunAudioLLM/Fun-CosyVoice3-0.5B-2512",),
        cached_file="llm.pt",
    ),
)
CASES = {
    # These have hiss, since an empty mel band holds only the FFT's rounding, which differs between CPUs.
    "CosyVoice3, an instruction": (
        "CosyVoice3",
        COLD | clip(24_000, hiss=0.05) | {"ref_text": "Be sad.<|endofprompt|>"},
    ),
    "CosyVoice3, to its end": (
        "CosyVoice3",
        COLD | WHOLE | clip(24_000, hiss=0.05) | {"input": "Good day to you, and to all the others."},
    ),
    "CosyVoice3, numbers": ("CosyVoice3", COLD | clip(24_000, hiss=0.05) | {"input": "Take 23... or 5%"}),
    "CosyVoice3, Chinese": ("CosyVoice3", COLD | clip(24_000, hiss=0.05) | {"input": "有 2 个（12.5元），"}),
    "CosyVoice3, tags": (
        "CosyVoice3",
        COLD
        | clip(24_000, 2.1, hiss=0.05)
        | {"input": "[breath]Good [D][EY1].", "normalize": False, "ref_text": "Be kind.<|endofprompt|>Ah."},
    ),
}
BROKEN = {
    "CosyVoice3, tags": [
        "llm.model.model.layers.0.self_attn.v_proj.weight",
        "spk_embed_affine_layer.weight",
        "decoder.estimator.layers.1.k_proj.weight",
        "f0_predictor.classifier.weight",
    ],
}
PUBLISHED = {
    "CosyVoice3": Published({}, {f"{part}.pt": (part, "F32") for part in ("llm", "flow", "hift")}),
}
