"""What the tests of every family need to know of MOSS-TTS."""

from dataclasses import replace
from functools import partial

from tests.families.moss_tts import checkpoint
from tests.support.traits import COLD, WHOLE, Codec, Head, Published, Traits, clip

_MOSS_DELAY = Traits(
    name="MOSS delay",
    family="moss-tts",
    build=partial(checkpoint.checkpoint, variant="delay"),
    sample_rate=24_000,
    head=Head.DELAY_PATTERN,
    codec=Codec.CAUSAL,
    frame_rate=12.5,
    step_width=7,
    reference_rate=24_000,
    designs_voice=True,
    reads_transcript=False,
    codes_profile_type="moss_tts",
    library="moss_tts.library_delay",
    http_case="MOSS delay, a clone",
    billions=10.3,
    repositories=("OpenMOSS-Team/MOSS-TTS-v1.5",),
    published_apart=(("audio_tokenizer", "OpenMOSS-Team/MOSS-Audio-Tokenizer", ""),),
)
_TUNED = replace(_MOSS_DELAY, codes_profile_type=None, http_case=None, billions=None, published_apart=())


def _tuned(name, repository, **traits):
    build = partial(checkpoint.tuned_checkpoint, name=repository)
    return replace(
        _TUNED, name=name, build=build, **{"repositories": (f"OpenMOSS-Team/{repository}",)} | traits
    )


KINDS = (
    _MOSS_DELAY,
    replace(
        _MOSS_DELAY,
        name="MOSS local",
        build=partial(checkpoint.checkpoint, variant="local"),
        sample_rate=48_000,
        head=Head.DEPTH_TRANSFORMER,
        step_width=4,
        reference_rate=48_000,
        tagged_text="[pause 3.2s]",
        library="moss_tts.library",
        http_case=None,
        billions=6.7,
        repositories=("OpenMOSS-Team/MOSS-TTS-Local-Transformer-v1.5",),
        published_apart=(),
    ),
    _tuned(
        "MOSS TTSD",
        "MOSS-TTSD-v1.0",
        needs_reference=True,
        designs_voice=False,
        reads_instructions=False,
        lasting_tags=("[S1]", "[S2]", "[S1]"),
    ),
    _tuned("MOSS VoiceGenerator", "MOSS-VoiceGenerator", reference_rate=None),
    _tuned(
        "MOSS SoundEffect",
        "MOSS-SoundEffect",
        reference_rate=None,
        designs_voice=False,
        required_fields=(("ambient_sound", "Rain."),),
        repositories=(),  # Real weights are checked by transcribing their speech.
    ),
)
CASES = {
    "MOSS delay, to its end": ("MOSS delay", COLD | WHOLE),
    "MOSS delay, a clone": (
        "MOSS delay",
        COLD
        | clip(24_000, 1.7)  # With so little text, the tokens depend on the reference audio.
        | {"input": "Ja.", "language": "German", "instructions": "Sadly."},
    ),
    "MOSS delay, punctuation": ("MOSS delay", COLD | {"input": "【a】好 的a.b--c... .d -> e?!"}),
    "MOSS TTSD, two speakers": (
        "MOSS TTSD",
        COLD
        | clip(24_000)
        | {"ref_audio_2": clip(24_000, 1.1, 0.05)["ref_audio"], "input": "[1] So-so; haha [2]No…"},
    ),
    "MOSS VoiceGenerator, to its end": ("MOSS VoiceGenerator", COLD | WHOLE | {"instructions": "Old."}),
    "MOSS SoundEffect, a length": (
        "MOSS SoundEffect",
        COLD | {"input": "", "ambient_sound": "Rain.", "duration_seconds": 1.5},
    ),
    "MOSS local, to its end": ("MOSS local", COLD | WHOLE),
    "MOSS local, a clone": (
        "MOSS local",
        COLD | clip(48_000, 1.7) | {"language": "German", "instructions": "Sadly."},
    ),
}
BROKEN = {
    "MOSS delay, a clone": ["emb_ext.5.weight", "encoder.3.transformer.layers.0.mlp.up_proj.weight"],
    "MOSS local, a clone": [
        "local_transformer.layers.0.self_attn.qkv_proj.weight",
        "decoder.2.transformer.layers.0.self_attn.o_proj.weight",
    ],
}
PUBLISHED = {
    # The hashes that are given for MOSS's two language models are not those of these layouts, although the
    # project that gives them builds tensors of the same names and shapes. So only their counts are compared.
    "MOSS delay": Published(
        {"audio_tokenizer/config.json": "published/moss-tts/codec-v1/config.json"},
        {"model.safetensors": ("delay", None), "audio_tokenizer/model.safetensors": ("codec-v1", "F32")},
    ),
    "MOSS local": Published(
        {
            "config.json": "published/moss-tts/local-v1.5/config.json",
            "audio_tokenizer/config.json": "published/moss-tts/codec-v2/config.json",
        },
        {"model.safetensors": ("local-v1.5", None), "audio_tokenizer/model.safetensors": ("codec-v2", "F32")},
    ),
}
