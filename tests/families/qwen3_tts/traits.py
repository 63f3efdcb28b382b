"""What the tests of every family need to know of Qwen3-TTS."""

from functools import partial

from tests.families.qwen3_tts import checkpoint
from tests.support.reference_audio import make_reference_audio
from tests.support.traits import Codec, Head, Published, Traits


def _qwen3_tts(task, sizes, **traits):
    return Traits(
        name=task,
        family="qwen3-tts",
        build=partial(checkpoint.checkpoint, task=task),
        sample_rate=24_000,
        head=Head.DEPTH_TRANSFORMER,
        codec=Codec.CAUSAL,
        frame_rate=12.5,
        step_width=16,
        library="qwen3_tts.library",
        repositories=tuple(f"Qwen/Qwen3-TTS-12Hz-{size}-{task}" for size in sizes),
        **traits,
    )


_GREEDY = {
    "input": "Good day to you.",
    "max_new_tokens": 24,
    "extra_params": {"do_sample": False, "subtalker_dosample": False},
}
_CLONE = _GREEDY | {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}


def _published(task):
    return Published(
        {
            "config.json": f"configs/qwen3-tts-12hz-1.7b-{task.lower()}.json",
            "speech_tokenizer/config.json": "configs/qwen3-tts-tokenizer-12hz.json",
            "generation_config.json": "published/qwen3-tts/generation_config.json",
        },
        {
            "model.safetensors": (f"1.7B-{task}", "BF16"),
            "speech_tokenizer/model.safetensors": ("codec", "F32"),
        },
        size="1b7",
    )


KINDS = (
    _qwen3_tts(
        "Base",
        ("1.7B", "0.6B"),
        codec_context_frames=99,
        reference_rate=24_000,
        needs_reference=True,
        http_case="a clone",
    ),
    _qwen3_tts("CustomVoice", ("1.7B", "0.6B"), voices=("serena", "ryan")),
    _qwen3_tts("VoiceDesign", ("1.7B",), designs_voice=True),
)
CASES = {
    "a speaker": ("CustomVoice", _GREEDY | {"voice": "Ryan", "language": "English"}),
    "instructions": ("CustomVoice", _GREEDY | {"voice": "serena", "instructions": "Say it sadly."}),
    "a dialect": ("CustomVoice", _GREEDY | {"voice": "eric", "input": "你好。", "language": "Chinese"}),
    "text read on the way": ("CustomVoice", _GREEDY | {"voice": "ryan", "non_streaming_mode": False}),
    "a designed voice": ("VoiceDesign", _GREEDY | {"instructions": "An old man.", "language": "German"}),
    "a vector": ("Base", _CLONE | {"x_vector_only_mode": True}),
    "a clone": ("Base", _CLONE),
    "a clone with more text than frames": ("Base", _CLONE | {"ref_text": "It is a rather long transcript."}),
    "a clone with all text first": ("Base", _CLONE | {"non_streaming_mode": True}),
    "a clone of a long sample": ("Base", _CLONE | {"ref_audio": make_reference_audio(24_000, 12.1)}),
}
BROKEN = {
    "a speaker": [
        "talker.model.layers.1.self_attn.k_norm.weight",
        "talker.code_predictor.lm_head.14.weight",
        "decoder.decoder.2.block.3.act1.beta",
    ],
    "a vector": ["speaker_encoder.fc.weight"],
    "a clone": ["encoder.downsample.conv.weight"],
}
PUBLISHED = {
    "Base": _published("Base"),
    "CustomVoice": _published("CustomVoice"),
}
