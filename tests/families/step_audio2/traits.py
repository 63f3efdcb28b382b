"""What the tests of every family need to know of Step-Audio 2."""

from dataclasses import replace

import torch

from omnibus_services.runtime.jobs import run_inline_for_result
from omnibus_services.tts.flow_reference import FlowReference
from tests.families.step_audio2 import checkpoint
from tests.support.traits import COLD, WHOLE, Codec, Head, Traits, clip


def generate_mels(codec):
    """A vocoder turns a small error in pitch into a large one in phase, so dtypes are compared on mels."""
    return run_inline_for_result(codec.generate_mels(torch.arange(3.0)[:, None], FlowReference(seed=0)))


_CHAT = Traits(
    name="Step-Audio 2",
    family="step-audio2",
    build=checkpoint.checkpoint,
    sample_rate=24_000,
    head=Head.SINGLE_TOKEN,
    codec=Codec.SENTENCE,
    frame_rate=25,
    step_width=1,
    reference_rate=24_000,
    needs_reference=True,
    reads_transcript=False,
    library="step_audio2.library",
    http_case="Step-Audio 2, instructions",
    codec_output=generate_mels,
    subfolders=("token2wav",),
    billions=7.8,
    repositories=("stepfun-ai/Step-Audio-2-mini",),
)
_BASE = replace(
    _CHAT,
    name="Step-Audio 2 Base",
    build=checkpoint.base_checkpoint,
    http_case=None,
    billions=None,
    repositories=("stepfun-ai/Step-Audio-2-mini-Base",),
)
KINDS = (_CHAT, _BASE)

# The clips have hiss, since an empty mel band holds only the FFT's rounding, which differs between CPUs.
_CLONE = COLD | clip(24_000, hiss=0.05) | {"seed": 5}
CASES = {
    "Step-Audio 2, instructions": (_CHAT.name, _CLONE | {"instructions": "Be kind."}),
    "Step-Audio 2, to its end": (_CHAT.name, _CLONE | WHOLE | {"input": "Good day to all 21 of you"}),
    "Step-Audio 2 Base, to its end": (
        _BASE.name,
        _CLONE | WHOLE | {"extra_params": {"temperature": 0, "repetition_penalty": 1.5}},
    ),
}
BROKEN = {
    "Step-Audio 2, instructions": [
        "model.layers.0.self_attn.v_proj.weight",
        "spk_embed_affine_layer.weight",
        "encoder.up_encoders.0.self_attn.linear_pos.weight",
        "decoder.estimator.layers.1.conv2.weight",
        "f0_predictor.classifier.weight",
    ],
}
